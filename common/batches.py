"""The batch that callbacks see under gossip, where one process steps several nodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning.pytorch.utilities.data import extract_batch_size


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


def count_samples(batch: Any) -> int:
    """The samples in a batch, over all the nodes that it holds."""
    if isinstance(batch, NodeBatches):
        return sum(map(extract_batch_size, batch.batches))
    return extract_batch_size(batch)
