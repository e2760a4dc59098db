"""Evaluation across processes that counts each image exactly once."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DistributedSampler

from litflock.common.errors import UsageError


class ExactShard(DistributedSampler[int]):
    """One process's share of a data set, without the repeats that `DistributedSampler` pads with.

    Being a `DistributedSampler` keeps Lightning from replacing it.
    """

    def __init__(self, dataset: Any, num_replicas: int, rank: int) -> None:
        if len(dataset) < num_replicas:
            raise UsageError(
                f"{num_replicas} processes cannot share {len(dataset)} evaluation images. Use fewer processes."
            )
        super().__init__(dataset, num_replicas, rank, shuffle=False)
        self._indices = range(rank, len(dataset), num_replicas)
        self.num_samples, self.total_size = len(self._indices), len(dataset)

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)


def evaluation_sampler(dataset: Any, trainer: Trainer | None) -> ExactShard | None:
    """This process's shard, or None where the strategy has each process see the whole set."""
    layout = getattr(trainer.strategy, "distributed_sampler_kwargs", None) if trainer is not None else None
    if not layout or layout["num_replicas"] <= 1:
        return None
    return ExactShard(dataset, layout["num_replicas"], layout["rank"])
