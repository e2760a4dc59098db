"""Bytes from every node to every other, with one message for each pair of processes."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from litflock.strategies.gossip.algorithms.links import Heard
from litflock.strategies.gossip.net.channel import Channel


class Slices:
    """Between the nodes `among`, of which `ranks` gives the processes."""

    def __init__(self, channel: Channel, ranks: NDArray[np.int64], among: Sequence[int]) -> None:
        self._channel = channel
        self._among = np.array(among)
        #: Each process's places in `among`.
        self._places = {rank: np.flatnonzero(ranks[self._among] == rank) for rank in ranks[self._among].tolist()}
        self._others = [rank for rank in self._places if rank != channel.rank]

    def scatter(self, messages: Tensor) -> Callable[[], Heard]:
        """Of [k, n, B], each node gets its column."""
        if not self._others:
            return lambda: Heard(messages.transpose(0, 1), self._among.tolist())
        by_rank = {rank: messages[:, places] for rank, places in self._places.items()}
        wait = self._start(by_rank, (len(messages), messages.shape[2]))
        return lambda: (heard := wait())._replace(rows=heard.rows.transpose(0, 1))

    def gather(self, messages: Tensor) -> Callable[[], Heard]:
        """Each node gets all rows of [k, B]."""
        return self._start(dict.fromkeys(self._places, messages), messages.shape[1:])

    def _start(self, by_rank: Mapping[int, Tensor], row_shape: Sequence[int]) -> Callable[[], Heard]:
        own = by_rank[self._channel.rank]
        inboxes = {rank: own.new_zeros(len(self._places[rank]), *row_shape) for rank in self._others}
        wait = self._post({rank: by_rank[rank].contiguous() for rank in self._others}, inboxes)

        def finish() -> Heard:
            ranks = [self._channel.rank, *wait()]
            rows = own.new_empty(len(self._among), *row_shape)
            for rank, part in (inboxes | {self._channel.rank: own}).items():
                rows[self._places[rank]] = part
            return Heard(rows, sorted(node for rank in ranks for node in self._among[self._places[rank]].tolist()))

        return finish

    def _post(self, sends: dict[int, Tensor], inboxes: dict[int, Tensor]) -> Callable[[], list[int]]:
        """The call that this returns fills the inboxes, and gives the ranks that were heard."""
        channel = self._channel
        if not channel.may_lose_processes:
            delivered = channel.post(sends, inboxes) if sends else lambda: None

            def wait_for_all() -> list[int]:
                delivered()
                return list(inboxes)

            return wait_for_all
        swapped = channel.start_swap("exchange", {rank: message.flatten().cpu() for rank, message in sends.items()})

        def wait_for_living() -> list[int]:
            heard = []
            for rank, message in swapped().items():
                if rank in inboxes and len(message) == inboxes[rank].numel():
                    inboxes[rank].view(-1).copy_(message)
                    heard.append(rank)
                elif rank in inboxes:
                    channel.complain(rank, f"its coded gradient has {len(message)} bytes, not {inboxes[rank].numel()}")
            return heard

        return wait_for_living
