"""Who is present: the one list of the nodes that take each optimizer step."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from torch import Tensor
from typing_extensions import override

from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.delays import Delays


class Presence:
    """All nodes of the processes that take part. A sample and a schedule of faults are other ways to make the list."""

    #: How many nodes are drawn for each round, where they are a sample. A server's graph then stays as it is.
    sample_size: int | None = None
    #: Whether a process has to train on without some of its own nodes.
    leaves_out_nodes = False

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def at(self, step: int) -> list[int]:
        """In rising order, and the same on every process."""
        _, ranks = self._channel.members
        is_whole = len(ranks) == self._channel.size
        return list(range(len(self._channel.ranks))) if is_whole else self._channel.nodes_of(ranks)

    def occasion(self, step: int) -> int:
        """Changes whenever the nodes must be set up anew, even with the same list, as after a quick return."""
        return self._channel.members[0]

    def held_at(self, step: int) -> list[int]:
        """Those of them that this process holds."""
        channel = self._channel
        return [node for node in self.at(step) if channel.ranks[node] == channel.rank]

    def delays(self, table: Callable[[], dict[str, Tensor]], staleness: int, living: Sequence[int]) -> Delays:
        """How late the messages between these nodes may be."""
        return Delays(table, staleness)


class Sample(Presence):
    """A fresh, uniform sample for each round. It follows from `seed_of` the round, so it needs no messages."""

    leaves_out_nodes = True
    sample_size: int

    def __init__(self, channel: Channel, size: int, local_steps: int, seed_of: Callable[[int], int]) -> None:
        super().__init__(channel)
        self.sample_size = size
        self._local_steps = local_steps
        self._seed_of = seed_of

    @override
    def at(self, step: int) -> list[int]:
        return _drawn(self._seed_of(self.occasion(step)), len(self._channel.ranks), self.sample_size)

    @override
    def occasion(self, step: int) -> int:
        return step // self._local_steps


@lru_cache(maxsize=16)
def _drawn(seed: int, nodes: int, size: int) -> list[int]:
    # RandomState's stream is frozen, so hosts with different NumPy versions draw the same nodes.
    return sorted(np.random.RandomState(seed).choice(nodes, size, replace=False).tolist())
