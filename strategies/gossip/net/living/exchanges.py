"""The exchanges of a rule between processes that may lag or fail."""

import zlib
from collections import Counter
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from litflock.strategies.gossip.net.channel import Exchange, like, raw_bytes
from litflock.strategies.gossip.net.living.checks import tensor_like
from litflock.strategies.gossip.net.living.line import ROUND, Line

#: The number of the stream of changes. A name's number is never negative.
_CHANGES = -1


class Exchanges:
    """On one graph, between the processes that were its members when it was built."""

    def __init__(self, line: Line, tokens: Mapping[int, str], graph: int, must_be_finite: bool) -> None:
        self._line, self._tokens, self._graph, self._must_be_finite = line, tokens, graph, must_be_finite
        self._changes_sent = 0
        self._changes_taken: Counter[int] = Counter()
        line.forget_graphs_before(graph)

    def post_latest(
        self, sends: Mapping[int, Tensor], inboxes: Mapping[int, Tensor], exchange: Exchange
    ) -> Callable[[], None]:
        """Returns the call that fills each inbox with the latest message of this name."""
        name, round_index, staleness, stand_in = exchange

        def label(tensor: Tensor) -> tuple[str, int, int, int]:
            return ROUND, self._graph, round_index, zlib.crc32(f"{name}/{tensor.nbytes}".encode())

        copies = {id(tensor): tensor for tensor in sends.values()}
        copies = {key: raw_bytes(tensor) for key, tensor in copies.items()}
        for rank, tensor in sends.items():
            self._line.send(self._tokens[rank], label(tensor), copies[id(tensor)], "exchange")

        def wait() -> None:
            for rank, inbox in inboxes.items():
                check = tensor_like(inbox, self._must_be_finite)
                payload = self._line.receive_latest(self._tokens[rank], label(inbox), staleness, check)
                if payload is not None:
                    inbox.copy_(like(inbox, payload))
                else:
                    # It was refused, or its sender lost before its first. For the few steps until the switch, ours do.
                    inbox.copy_(sends[rank] if rank in sends and sends[rank].shape == inbox.shape else stand_in)

        return wait

    def post_in_order(self, sends: Mapping[int, Tensor], staleness: int) -> Callable[[], list[list[Tensor]]]:
        """Returns the call that gives, for each of these ranks, its messages that have not been taken yet."""
        for rank, tensor in sends.items():
            label = ROUND, self._graph, self._changes_sent, _CHANGES
            self._line.send(self._tokens[rank], label, raw_bytes(tensor), "exchange")
        self._changes_sent += 1

        def take(rank: int, ours: Tensor) -> list[Tensor]:
            owed = [(ROUND, self._graph, n, _CHANGES) for n in range(self._changes_taken[rank], self._changes_sent)]
            check = tensor_like(ours, self._must_be_finite)
            payloads = self._line.receive_in_order(self._tokens[rank], owed, staleness, check)
            self._changes_taken[rank] += len(payloads)
            return [torch.zeros_like(ours) if each is None else like(ours, each) for each in payloads]

        return lambda: [take(rank, ours) for rank, ours in sends.items()]
