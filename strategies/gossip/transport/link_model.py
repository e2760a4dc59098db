"""How long a run would have taken on given links, worked out from its recorded messages."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from litflock.common.options import checked_number
from litflock.strategies.gossip.net.traffic import Traffic

_BYTES_PER_MEGABIT = 125_000


@dataclass(frozen=True, kw_only=True)
class LinkModel:
    """Every node is a machine with one link, which carries `bandwidth_mbps` in each direction.

    A hop takes a round trip, in which the receiver asks and the sender answers, plus the time that its bytes take on
    the busiest link. All nodes wait for it.

    >>> links = LinkModel(bandwidth_mbps=8, delay_ms=50)
    >>> links.seconds(Traffic(hops=10, link_bytes=2_000_000), compute_seconds=4)
    7.0

    Args:
        bandwidth_mbps: In megabits per second.
        delay_ms: One way, between any two machines.
        server_bandwidth_mbps: That of a server's link, which all its clients share. By default it holds nobody up.
    """

    bandwidth_mbps: float = math.inf
    delay_ms: float = 0.0
    server_bandwidth_mbps: float = math.inf

    def __post_init__(self) -> None:
        checked_number("bandwidth_mbps", self.bandwidth_mbps, 0, ends="(]")
        checked_number("delay_ms", self.delay_ms, 0)
        checked_number("server_bandwidth_mbps", self.server_bandwidth_mbps, 0, ends="(]")

    def seconds(self, traffic: Traffic, compute_seconds: float) -> float:
        """The time by which this traffic has passed, where one node has computed for `compute_seconds`."""
        round_trip, rate = 2 * self.delay_ms / 1e3, self.bandwidth_mbps * _BYTES_PER_MEGABIT
        background = traffic.background_hops * round_trip + traffic.background_link_bytes / rate
        through_server = traffic.server_bytes_sent + traffic.server_bytes_received
        transfer = max(traffic.link_bytes / rate, through_server / (self.server_bandwidth_mbps * _BYTES_PER_MEGABIT))
        return max(compute_seconds, background) + traffic.hops * round_trip + transfer


def first_to_reach(target: float, curve: Iterable[tuple[float, float | None]]) -> float | None:
    """From pairs of cost and accuracy in a run's order, the first cost at which the accuracy was `target` or more.

    The cost can be seconds or bytes. An accuracy of None was not measured, and nothing is interpolated.

    >>> first_to_reach(0.8, [(1.5, 0.6), (3.0, None), (4.5, 0.83), (6.0, 0.79)])
    4.5
    """
    return next((cost for cost, accuracy in curve if accuracy is not None and accuracy >= target), None)
