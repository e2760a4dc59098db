"""Data sets that make a whole batch at once, yet suit any DataLoader."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate, get_worker_info

MAX_PIPED_BYTES = 2**20


class Batch(Sequence[tuple[Tensor, int]]):
    """Stacked images and labels. To a collate function that does not know it, it is a list of samples."""

    __slots__ = ("images", "labels")

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Batch(self.images[index], self.labels[index])
        return self.images[index], int(self.labels[index])

    def __iter__(self) -> Iterator[tuple[Tensor, int]]:
        return zip(self.images, self.labels.tolist(), strict=True)


def collate(samples: Any) -> Any:
    """torch's `default_collate`, except that a `Batch` is not taken apart and stacked again."""
    if type(samples) is not Batch:
        return default_collate(samples)
    pair = [samples.images, samples.labels]
    return pair if get_worker_info() is None else _ThroughPipe(pair)


class _ThroughPipe(list[Any]):
    """Leaves a worker with its small tensors copied into the pipe, and arrives as a plain list.

    torch would set up shared memory for each tensor, which takes longer than preparing a small batch.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        small = [_is_small_tensor(item) for item in self]
        return _arrived, ([item.numpy() if sent else item for item, sent in zip(self, small, strict=True)], small)


def _is_small_tensor(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.float32, torch.int64) and item.nbytes <= MAX_PIPED_BYTES


def _arrived(items: list[Any], small: list[bool]) -> list[Any]:
    return [torch.from_numpy(item) if sent else item for item, sent in zip(items, small, strict=True)]


class LabelledImages(Dataset[tuple[Tensor, int]]):
    """Images whose labels, `targets`, are known without decoding any."""

    targets: Tensor

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        raise NotImplementedError

    def select(self, indices: Tensor, *, augment: bool) -> "LabelledImages":
        """The images at `indices`. With `augment` false, they are prepared as for evaluation."""
        raise NotImplementedError

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.__getitems__([range(len(self))[index]])[0]

    def __len__(self) -> int:
        return len(self.targets)
