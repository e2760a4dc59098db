"""Each rank's part of every global batch."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from litflock.common.messages import all_gather_values, broadcast_value
from litflock.common.shares import apportion


class Part(NamedTuple):
    """This rank has `own` of a global batch's `whole` samples."""

    own: int
    whole: int


class SharedBatches:
    """A batch sampler. One global batch is as many of `batches` as there are ranks, divided by `shares`.

    Args:
        batches: The user's batch sampler.
        sharded: Whether `batches` is this rank's shard already. If not, rank 0 draws the order for all.
        least: The fewest samples that a rank can train on: 2 with BatchNorm.
    """

    def __init__(self, batches: Any, shares: Sequence[float], rank: int, *, sharded: bool, least: int = 1) -> None:
        self.batches, self.rank, self.sharded, self.least = batches, rank, sharded, least
        self.sampler = getattr(batches, "sampler", None)  # where Lightning looks for `set_epoch`
        #: The parts handed to the loader and not yet trained on.
        self.parts: deque[Part] = deque()
        self.handed_out = 0
        self._ranks = len(shares)
        self._schedule = [(0, list(shares))]

    def change_shares(self, shares: Sequence[float], first_batch: int) -> None:
        """All ranks must name the same batch of this epoch, and one that none of their loaders has asked for yet."""
        self._schedule.append((first_batch, list(shares)))

    def __len__(self) -> int:
        if self.sharded:
            return len(self.batches)
        drop_last = getattr(self.batches, "drop_last", False)
        return (math.floor if drop_last else math.ceil)(len(self.batches) / self._ranks)

    def __iter__(self) -> Iterator[list[Any]]:
        self.parts.clear()
        self._schedule = [(0, self._schedule[-1][1])]
        for number, whole in enumerate(self._joined_shards() if self.sharded else self._drawn_by_rank_zero()):
            shares = next(shares for first, shares in reversed(self._schedule) if first <= number)
            # With at most one sample a rank, DDP would give none of them more.
            least = self.least if len(whole) > self._ranks else 1
            sizes = apportion(len(whole), shares, least)
            start, own = sum(sizes[: self.rank]), sizes[self.rank]
            self.parts.append(Part(own, len(whole)))
            self.handed_out = number + 1
            # DDP needs a step from every rank, so one without a sample borrows some, which get the weight 0.
            yield whole[start : start + own] or whole[:least]

    def _own_batches(self) -> list[list[Any]]:
        # A sampler over a NumPy array yields NumPy's integers, each of which would travel as a tensor of its own.
        return [[int(index) if isinstance(index, np.integer) else index for index in batch] for batch in self.batches]

    def _drawn_by_rank_zero(self) -> list[list[Any]]:
        drawn = broadcast_value(self._own_batches() if self.rank == 0 else None)
        groups = [drawn[start : start + self._ranks] for start in range(0, len(drawn), self._ranks)]
        if groups and len(groups[-1]) < self._ranks and getattr(self.batches, "drop_last", False):
            groups.pop()
        return [[index for batch in group for index in batch] for group in groups]

    def _joined_shards(self) -> list[list[Any]]:
        shards = all_gather_values(self._own_batches())
        wholes = [[index for batch in group for index in batch] for group in zip(*shards, strict=False)]
        if wholes and type(self.sampler) is DistributedSampler:  # which pads the last batch with repeats
            earlier = {index for whole in wholes[:-1] for index in whole}
            wholes[-1] = [index for index in dict.fromkeys(wholes[-1]) if index not in earlier]
        return wholes
