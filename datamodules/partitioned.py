"""Any data module, with its training data split among nodes."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from litflock.common.errors import UsageError
from litflock.datamodules.partitioners import PARTITIONERS, class_counts, load_partition
from litflock.datamodules.partitioners.inputs import Indices, check_nodes
from litflock.datamodules.partitioners.labels import read_labels
from litflock.datamodules.partitioners.shards import PartitionedDataset, Shard

_DELEGATED_HOOKS = (
    *("prepare_data", "setup", "teardown", "on_exception", "state_dict", "load_state_dict"),
    *("val_dataloader", "test_dataloader", "predict_dataloader"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
)
_LOADER_SETTINGS = (
    *("batch_size", "num_workers", "collate_fn", "pin_memory", "drop_last", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "generator", "prefetch_factor", "persistent_workers", "in_order"),
)


class PartitionedDataModule(LightningDataModule):
    """Split another data module's training set among nodes. Strategies other than gossip see the pooled data.

    Everything but the train loader is the wrapped module's own. That loader keeps its settings, and always shuffles.

    >>> from litflock.datamodules import SyntheticDataModule
    >>> data = PartitionedDataModule(SyntheticDataModule(), 8, "classes", options={"classes_per_node": 2})

    Args:
        data: A data module whose `train_dataloader` returns one DataLoader over an indexable data set.
        nodes: The number of shards.
        partition: A name in `PARTITIONERS`, or the path of a `.json` file that `litflock partition` saved.
        options: The partitioner's own arguments, such as `alpha`.
        seed: The same seed gives the same shards in every process.
        labels: One label per training sample, where they cannot be read from the data set.
    """

    def __init__(
        self,
        data: LightningDataModule,
        nodes: int,
        partition: str = "iid",
        options: dict[str, Any] | None = None,
        seed: int = 0,
        labels: Sequence[Any] | None = None,
    ) -> None:
        if not isinstance(data, LightningDataModule):
            raise UsageError(
                f"data must be a LightningDataModule, not {type(data).__name__}. "
                "Wrap a data set with LightningDataModule.from_datasets."
            )
        check_nodes(nodes)
        self.data = data
        super().__init__()
        self.nodes, self.partition, self.options, self.seed = nodes, str(partition), dict(options or {}), seed
        self.prepare_data_per_node = data.prepare_data_per_node
        self.allow_zero_length_dataloader_with_multiple_devices = (
            data.allow_zero_length_dataloader_with_multiple_devices
        )
        # Lightning asks whether a hook is overridden, so the wrapper must have just those that the wrapped module has.
        for hook in _DELEGATED_HOOKS:
            setattr(self, hook, getattr(data, hook))
        self._given_labels = labels
        self._split: tuple[Any, Any, list[Indices]] | None = None
        if not self._is_saved:
            self._check_options()

    @property
    def trainer(self) -> Any:
        return self.data.trainer

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        self.data.trainer = trainer

    @property
    def batch_size(self) -> int:
        return self.data.batch_size  # type: ignore[attr-defined]

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self.data.batch_size = size  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        """Facts about the data, such as its number of classes, are the wrapped module's."""
        if name.startswith("_") or name == "data":
            raise AttributeError(name)
        return getattr(self.data, name)

    @property
    def labels(self) -> Any:
        """The label of each training sample. Read it after `setup`."""
        return (self._split or self._split_of(self.data.train_dataloader()))[1]

    @property
    def shards(self) -> list[Indices]:
        """Each node's indices into the training set. Read it after `setup`."""
        return (self._split or self._split_of(self.data.train_dataloader()))[2]

    def class_counts(self) -> Indices:
        """[nodes, classes] How many samples of each class each node has."""
        return class_counts(self.labels, self.shards)

    def train_dataloader(self) -> DataLoader[Any]:
        loader = self.data.train_dataloader()
        shards = self._split_of(loader)[2]
        return DataLoader(PartitionedDataset(_samples_of(loader), shards), shuffle=True, **loader_settings(loader))

    @property
    def _is_saved(self) -> bool:
        return self.partition.lower().endswith(".json")

    def _check_options(self) -> None:
        try:
            inspect.signature(PARTITIONERS[self.partition]).bind([], self.nodes, seed=self.seed, **self.options)
        except TypeError as error:
            raise UsageError(f"Wrong options for the {self.partition} partition: {error}.") from None

    def _split_of(self, loader: Any) -> tuple[Any, Any, list[Indices]]:
        """The loader's data set, its labels and its shards, worked out once per data set."""
        samples = _samples_of(loader)
        if self._split is None or self._split[0] is not loader.dataset or len(self._split[1]) != len(samples):
            labels = read_labels(samples) if self._given_labels is None else self._given_labels
            if len(labels) != len(samples):
                raise UsageError(f"There are {len(labels):,} labels for {len(samples):,} samples. Give one for each.")
            self._split = loader.dataset, labels, self._partitioned(labels)
        return self._split

    def _partitioned(self, labels: Any) -> list[Indices]:
        if not self._is_saved:
            return PARTITIONERS[self.partition](labels, self.nodes, seed=self.seed, **self.options)
        shards = load_partition(self.partition, labels)
        if len(shards) != self.nodes:
            raise UsageError(
                f"The partition {self.partition} has {len(shards)} nodes, not {self.nodes}. Set nodes to {len(shards)}."
            )
        return shards


def loader_settings(loader: DataLoader[Any]) -> dict[str, Any]:
    """The arguments that build a loader like this one, its data set and sampler apart."""
    return {name: getattr(loader, name) for name in _LOADER_SETTINGS}


def _samples_of(loader: Any) -> Any:
    """The data set that the loader really draws from."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or loader.batch_size is None:
        raise UsageError(
            "Only one DataLoader with a batch_size, over an indexable data set, can be partitioned. "
            "Split other data yourself, and pass the parts to NodeDataModule."
        )
    if isinstance(loader.sampler, SubsetRandomSampler):
        return Shard(loader.dataset, np.asarray(loader.sampler.indices, dtype=np.int64))
    if not isinstance(loader.sampler, RandomSampler | SequentialSampler | DistributedSampler):
        raise UsageError(
            f"A partition would discard the train loader's {type(loader.sampler).__name__}. "
            "Remove the sampler, or split the data yourself and pass the parts to NodeDataModule."
        )
    return loader.dataset
