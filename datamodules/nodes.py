"""Data that is already split by site."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset, IterableDataset

from litflock.common.errors import UsageError
from litflock.datamodules.batches import collate


class NodeDataModule(LightningDataModule):
    """One training set per node. Under gossip node i reads `train[i]` alone; other strategies see them pooled.

    >>> from torch.utils.data import TensorDataset
    >>> sites = [TensorDataset(torch.randn(size, 4), torch.randint(2, (size,))) for size in (100, 60, 80)]
    >>> data = NodeDataModule(train=sites, batch_size=20)

    Args:
        train: The nodes' data sets, which may differ in length.
        val: One validation set, on which every node is evaluated.
        batch_size: Samples per node and step.
        test: One test set.
        num_workers: Loader processes.
        collate_fn: As for a DataLoader.
    """

    def __init__(
        self,
        train: Sequence[Dataset[Any]],
        val: Dataset[Any] | None = None,
        batch_size: int = 32,
        *,
        test: Dataset[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        super().__init__()
        self.train, self.val, self.test = _pooled(train), val, test
        self.batch_size, self.num_workers, self.collate_fn = batch_size, num_workers, collate_fn
        # Lightning runs a stage if its hook is overridden, so a hook exists only where its data does.
        if val is not None:
            self.val_dataloader = self._val_dataloader  # type: ignore[method-assign]
        if test is not None:
            self.test_dataloader = self._test_dataloader  # type: ignore[method-assign]

    @property
    def nodes(self) -> int:
        return len(self.train.node_datasets)

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.train, shuffle=not isinstance(self.train, IterableDataset))

    def _val_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.val)

    def _test_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.test)

    def _loader(self, dataset: Any, shuffle: bool = False) -> DataLoader[Any]:
        return DataLoader(
            dataset,
            self.batch_size,
            shuffle,
            num_workers=self.num_workers,
            collate_fn=self.collate_fn or collate,
            pin_memory=torch.cuda.is_available(),
        )


class PooledDatasets(ConcatDataset[Any]):
    """Indexable data sets end to end."""

    def __init__(self, datasets: Sequence[Dataset[Any]]) -> None:
        super().__init__(datasets)
        self.node_datasets = list(datasets)


class PooledStreams(ChainDataset):
    """Iterable data sets, one after another."""

    def __init__(self, datasets: Sequence[Dataset[Any]]) -> None:
        super().__init__(datasets)
        self.node_datasets = list(datasets)


def _pooled(train: Sequence[Any]) -> PooledDatasets | PooledStreams:
    if not isinstance(train, Sequence) or not train or any(isinstance(part, DataLoader) for part in train):
        raise UsageError("train must be a list with one data set per node, such as [site_a, site_b].")
    streams = sum(isinstance(part, IterableDataset) for part in train)
    if streams == len(train):
        return PooledStreams(train)
    if streams:
        raise UsageError("train mixes iterable and indexable data sets. Give every node the same kind.")
    for node, part in enumerate(train):
        if not len(part):
            raise UsageError(f"Node {node}'s training set is empty. Give it data, or leave it out.")
    return PooledDatasets(train)
