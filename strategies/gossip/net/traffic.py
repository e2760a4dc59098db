"""The record of a run's messages, reduced to what decides how long they take."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class Traffic:
    """Running totals over a run, as if each node were a machine. They are the same on every process.

    A hop is a set of messages that travel at the same time. A gossip exchange is one hop, an upload to a server or a
    download is one, and a ring all-reduce is 2(N − 1).

    >>> traffic = Traffic()
    >>> traffic.add_all_reduce(nodes=4, size=1000, times=10)
    >>> traffic.hops, traffic.link_bytes
    (60, 15000)
    """

    #: Hops that the nodes waited for, and the sum over them of the most that one node sent or received.
    hops: int = 0
    link_bytes: int = 0
    #: The same for hops that ran beside the forward and backward passes.
    background_hops: int = 0
    background_link_bytes: int = 0
    #: What a server would have sent to all its clients, and received from them.
    server_bytes_sent: int = 0
    server_bytes_received: int = 0

    def add_hop(self, link_bytes: int, *, in_background: bool = False) -> None:
        """A hop in which nothing is sent does not count."""
        if in_background:
            self.background_hops += link_bytes > 0
            self.background_link_bytes += link_bytes
        else:
            self.hops += link_bytes > 0
            self.link_bytes += link_bytes

    def add_all_reduce(self, nodes: int, size: int, times: int = 1) -> None:
        """Ring all-reduces of `size` bytes. DDP makes one for each step."""
        self.hops += times * 2 * (nodes - 1)
        self.link_bytes += times * (2 * (nodes - 1) * size // nodes)
