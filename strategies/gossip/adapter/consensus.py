"""The average model's scores over all sites, where each process can score it only on its own data."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from litflock.common.sample_counts import SampleCounters, each_loader
from litflock.strategies.gossip.adapter import internals
from litflock.strategies.gossip.adapter.loaders import is_per_process
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.site.logbook import Key
from litflock.strategies.gossip.site.nodes import Nodes

#: One process's value of a key, and the samples behind it.
Part = tuple[float, float]


class Consensus:
    """Only logged numbers and the sums inside metrics leave a process. A metric's list of predictions never does."""

    def __init__(self, trainer: Trainer, nodes: Nodes, channel: Channel) -> None:
        self._trainer, self._nodes, self._channel = trainer, nodes, channel
        #: For each loader of the running evaluation: whether the processes read different data, and the samples read.
        self._is_split: list[bool] = []
        self._samples: list[int] = []
        self._count = SampleCounters([], combined=False)
        #: The processes read unequal numbers of batches, so they can meet only once all are through.
        self._has_read_all = False

    def take_over_syncing(self, metrics: Iterable[Metric], may_pool: bool, stack: ExitStack) -> None:
        """Until `stack` closes, only the average model's metrics add up their states, if they `may_pool`."""
        for metric in metrics:
            pools = self._pools(metric) if may_pool else lambda: False
            stack.enter_context(internals.replaced(metric, "distributed_available_fn", pools))
            stack.enter_context(internals.replaced(metric, "dist_sync_fn", self._gather))

    def begin(self, loaders: Any) -> None:
        self._is_split = list(map(is_per_process, each_loader(loaders)))
        self._samples = [0] * len(self._is_split)
        self._count = SampleCounters(loaders, combined=False)

    def count(self, batch: Any, loader: int | None) -> None:
        if any(self._is_split):
            self._samples[loader or 0] += self._count(batch, loader or 0) or 1

    def end_batches(self) -> None:
        self._has_read_all = True

    def end(self) -> None:
        self._is_split, self._samples, self._has_read_all = [], [], False

    def pooled(self, values: Mapping[Key, float], weights: Mapping[Key, int]) -> dict[Key, float]:
        """From this process's values to the job's. Every process must call it.

        Args:
            weights: The samples behind each value that was logged batch by batch. Others count by all that were read.
        """
        if not any(self._is_split):
            return dict(values)
        own = {key: (value, weights.get(key) or self._read_for(key)) for key, value in values.items()}
        parts: dict[Key, list[Part]] = {}
        for of_rank in self._channel.all_gather("logs", own):
            for key, part in of_rank.items():
                parts.setdefault(Key(*key), []).append(part)
        return {key: _combined(key.reduction, each if self._splits(key) else each[:1]) for key, each in parts.items()}

    def _splits(self, key: Key) -> bool:
        return key.loader is None or self._is_split[key.loader]

    def _read_for(self, key: Key) -> int:
        return sum(self._samples) if key.loader is None else self._samples[key.loader]

    def _pools(self, metric: Metric) -> Callable[[], bool]:
        name, is_summed = type(metric).__name__, internals.has_only_sums(metric)

        def pools() -> bool:
            is_due = self._has_read_all and any(self._is_split) and self._nodes.active == self._nodes.count
            if is_due and not is_summed:
                warnings.warn(
                    f"{name} keeps more than sums, which may not leave a site, so its _consensus value is the mean of "
                    "the processes' own. For a curve or an area under one, set `thresholds`, which makes it exact.",
                    stacklevel=1,
                )
            return is_due and is_summed

        return pools

    def _gather(self, state: Tensor, group: Any = None) -> list[Tensor]:
        # Within a turn the other processes are hidden.
        with internals.replaced(self._nodes, "active", None):
            return self._channel.all_gather("logs", state)


def _combined(reduction: str, parts: Iterable[Part]) -> float:
    values, weights = zip(*parts, strict=True)
    if reduction != "mean":
        return {"sum": sum, "max": max, "min": min}[reduction](values)  # type: ignore[operator]
    if len(set(values)) == 1:
        return values[0]
    return sum(value * weight for value, weight in zip(values, weights, strict=True) if weight) / max(sum(weights), 1)
