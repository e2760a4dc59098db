"""Batches as several plug-ins see them: one per node under gossip, counted, and without end."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from litflock.common.errors import UsageError


@dataclass
class NodeBatches:
    """One batch per node held. Indexing and unpacking reach the first, the node that callbacks see."""

    batches: list[Any]

    def __getitem__(self, key: Any) -> Any:
        return self.batches[0][key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches[0])

    def __len__(self) -> int:
        return len(self.batches[0])


def count_samples(batch: Any, *, unknown: int) -> int:
    """The samples in a batch, over all the nodes that it holds; `unknown` where it has no tensor to tell by."""
    try:
        if isinstance(batch, NodeBatches):
            return sum(map(extract_batch_size, batch.batches))
        return extract_batch_size(batch)
    except MisconfigurationException:
        return unknown


def endless(loader: Iterable[Any], complaint: str) -> Iterator[Any]:
    """The loader's batches again and again. Unlike `itertools.cycle`, this keeps none of them."""
    while True:
        empty = True
        for batch in loader:
            empty = False
            yield batch
        if empty:
            raise UsageError(complaint)
