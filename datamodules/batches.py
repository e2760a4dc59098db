"""Data sets that make a whole batch at once, yet suit any DataLoader."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate, get_worker_info

MAX_PIPED_BYTES = 2**20


@dataclass(frozen=True)
class Deferred:
    """An array that becomes a tensor when it is first used. Images thus leave a worker as bytes, not as floats."""

    values: np.ndarray
    convert: Callable[[np.ndarray], Tensor]

    def tensor(self) -> Tensor:
        return self.convert(self.values)


class Batch(Sequence[tuple[Tensor, int]]):
    """Stacked images and labels. To a collate function that does not know it, it is a list of samples."""

    __slots__ = ("labels", "stored")

    def __init__(self, images: Tensor | Deferred, labels: Tensor) -> None:
        self.stored, self.labels = images, labels

    @property
    def images(self) -> Tensor:
        if isinstance(self.stored, Deferred):
            self.stored = self.stored.tensor()
        return self.stored

    @images.setter
    def images(self, images: Tensor) -> None:
        self.stored = images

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
    return [samples.images, samples.labels] if get_worker_info() is None else _ThroughPipe(samples)


class _ThroughPipe(Sequence[Tensor]):
    """Leaves a worker copied into the pipe if it is small, and arrives as a plain list of images and labels.

    torch would set up shared memory for each tensor, which takes longer than preparing a small batch.
    """

    def __init__(self, batch: Batch) -> None:
        self._pair = [batch.stored, batch.labels]

    def __len__(self) -> int:
        return len(self._pair)

    def __getitem__(self, index: Any) -> Any:
        self._pair = _arrived(self._pair)
        return self._pair[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._pair[index] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, ([_for_the_pipe(item) for item in self._pair],)


def _for_the_pipe(item: Any) -> Any:
    if isinstance(item, Deferred):
        return item if item.values.nbytes <= MAX_PIPED_BYTES else item.tensor()
    if isinstance(item, Tensor) and item.dtype in (torch.float32, torch.int64) and item.nbytes <= MAX_PIPED_BYTES:
        return Deferred(item.numpy(), torch.from_numpy)
    return item


def _arrived(items: list[Any]) -> list[Any]:
    return [item.tensor() if isinstance(item, Deferred) else item for item in items]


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
