"""A shared gradient's sums on a named graph. Two processes talk only if it links their nodes."""

from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from litflock.common.messages import decode, encode
from litflock.strategies.gossip.graphs.sum_trees import SumTrees
from litflock.strategies.gossip.net.channel import Channel, Tag


class TreeSums:
    """For processes that cannot be lost. `links` are between nodes, with a row for each receiver."""

    def __init__(self, channel: Channel, links: csr_array) -> None:
        self._channel = channel
        receivers, senders = (channel.ranks[ends] for ends in links.nonzero())
        trees = SumTrees(csr_array((np.ones(len(senders)), (receivers, senders)), shape=(channel.size,) * 2))
        rank, is_root = channel.rank, channel.rank == trees.root
        self._parts_from = np.flatnonzero(trees.up == rank).tolist()
        self._part_to = [] if is_root else [int(trees.up[rank])]
        self._sum_from = [] if is_root else [int(trees.down[rank])]
        self._sum_to = np.flatnonzero(trees.down == rank).tolist()

    def add_up(self, tag: Tag, tensor: Tensor) -> Tensor:
        parts = {rank: torch.empty_like(tensor) for rank in self._parts_from}
        self._pass({}, parts)
        for part in parts.values():
            tensor.add_(part)
        self._pass(dict.fromkeys(self._part_to, tensor), {})
        self._pass({}, dict.fromkeys(self._sum_from, tensor))
        self._pass(dict.fromkeys(self._sum_to, tensor), {})
        return tensor

    def all_gather(self, tag: Tag, value: Any) -> list[Any]:
        by_rank = {self._channel.rank: value}
        for rank in self._parts_from:
            by_rank |= self._receive(rank)
        self._send(self._part_to, by_rank)
        for rank in self._sum_from:
            by_rank = self._receive(rank) | {self._channel.rank: value}
        self._send(self._sum_to, by_rank)
        return [by_rank[rank] for rank in sorted(by_rank)]

    def _pass(self, sends: dict[int, Tensor], inboxes: dict[int, Tensor]) -> None:
        if sends or inboxes:
            self._channel.post(sends, inboxes)()

    def _send(self, ranks: list[int], value: Any) -> None:
        if ranks:
            message = encode(value)
            for each in torch.tensor([len(message)], device="cpu"), message:
                self._pass(dict.fromkeys(ranks, each), {})

    def _receive(self, rank: int) -> Any:
        self._pass({}, {rank: (length := torch.empty(1, dtype=torch.int64, device="cpu"))})
        self._pass({}, {rank: (message := torch.empty(int(length), dtype=torch.uint8, device="cpu"))})
        return decode(message, self._channel.device)
