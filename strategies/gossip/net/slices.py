"""Bytes between all nodes and those that serve a slice of a sum, with one message for each pair of processes."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from litflock.strategies.gossip.algorithms.links import Heard, Party
from litflock.strategies.gossip.net.channel import Channel

#: For each process, its places in a list of nodes.
Places = dict[int, NDArray[np.int64]]


class Slices:
    """`ranks` gives each node's process."""

    def __init__(self, channel: Channel, ranks: NDArray[np.int64], party: Party) -> None:
        self._channel = channel
        self._ranks = ranks
        self._party = party
        self._senders, self._servers = (_places_by_rank(ranks[list(nodes)]) for nodes in party)

    def scatter(self, messages: Tensor) -> Callable[[], Heard]:
        """Of [k, servers, B], each server gets its column."""
        sends = {rank: messages[:, places] for rank, places in self._servers.items()}
        served = len(self._servers.get(self._channel.rank, ()))
        rows = messages.new_zeros(len(self._party.nodes), served, messages.shape[2])
        wait = self._start(sends, rows, self._senders if served else {})
        return lambda: wait()._replace(rows=rows.transpose(0, 1))

    def gather(self, messages: Tensor) -> Callable[[], Heard]:
        """All nodes get the rows of the servers held, [k, B]."""
        rows = messages.new_zeros(len(self._party.servers), messages.shape[1])
        return self._start(dict.fromkeys(self._senders if len(messages) else (), messages), rows, self._servers)

    def _start(self, sends: Mapping[int, Tensor], rows: Tensor, sources: Places) -> Callable[[], Heard]:
        """The call that this returns fills each source's places in `rows`."""
        channel = self._channel
        inboxes = {rank: torch.zeros_like(rows[: len(places)]) for rank, places in sources.items()}
        if channel.rank in inboxes:
            rows[sources[channel.rank]] = sends[channel.rank]
            del inboxes[channel.rank]
        wait = self._post({rank: each.contiguous() for rank, each in sends.items() if rank != channel.rank}, inboxes)

        def finish() -> Heard:
            is_whole, present = wait(), set(channel.present)
            for rank, part in inboxes.items():
                rows[sources[rank]] = part
            living = [node for node in self._party.nodes if self._ranks[node] in present]
            return Heard(rows, living, is_whole and len(living) == len(self._party.nodes))

        return finish

    def _post(self, sends: dict[int, Tensor], inboxes: dict[int, Tensor]) -> Callable[[], bool]:
        """The call that this returns fills the inboxes, and says whether it could fill them all."""
        channel = self._channel
        if not channel.may_lose_processes:
            delivered = channel.post(sends, inboxes) if sends or inboxes else lambda: None
            return lambda: delivered() is None
        swapped = channel.start_swap("exchange", {rank: message.flatten().cpu() for rank, message in sends.items()})

        def wait() -> bool:
            arrived, filled = swapped(), 0
            for rank in inboxes.keys() & arrived.keys():
                if (size := len(arrived[rank])) == inboxes[rank].numel():
                    inboxes[rank].view(-1).copy_(arrived[rank])
                    filled += 1
                else:
                    channel.complain(rank, f"its coded gradient has {size} bytes, not {inboxes[rank].numel()}")
            return filled == len(inboxes)

        return wait


def _places_by_rank(ranks: NDArray[np.int64]) -> Places:
    return {rank: np.flatnonzero(ranks == rank) for rank in dict.fromkeys(ranks.tolist())}
