"""Data sets that read through a partition."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset, Subset

from litflock.datamodules.partitioners.inputs import Indices


class Shard(Subset[Any]):
    """A `Subset` whose indices are an array. A batch is one call to the data set, where that has `__getitems__`."""

    indices: Any

    def __init__(self, dataset: Dataset[Any], indices: Indices) -> None:
        self.dataset = dataset
        self.indices = indices

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[self.indices[index].tolist()]

    def __getitems__(self, indices: list[int]) -> Any:
        picked = self.indices[indices].tolist()
        fetch_batch = getattr(self.dataset, "__getitems__", None)
        return [self.dataset[index] for index in picked] if fetch_batch is None else fetch_batch(picked)


class PartitionedDataset(Shard):
    """All nodes' samples in their original order, with each node's own in `node_datasets`."""

    def __init__(self, dataset: Dataset[Any], shards: Sequence[Indices]) -> None:
        super().__init__(dataset, np.unique(np.concatenate(shards)))
        self.node_datasets: Sequence[Dataset[Any]] = [Shard(dataset, shard) for shard in shards]
