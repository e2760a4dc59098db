"""Generated images of any shape, for tests and for timing."""

import copy
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from litflock.datamodules.base import ImageDataModule, check_at_least
from litflock.datamodules.batches import Batch, LabelledImages

PATTERN_SIDE = 4


class SyntheticImages(LabelledImages):
    """Image i is its class's pattern plus a stretch of one long noise signal, so a large set takes little memory."""

    def __init__(self, patterns: Tensor, count: int, generator: torch.Generator, constant: bool) -> None:
        self.patterns, self.constant = patterns, constant
        self.targets = torch.randperm(count, generator=generator) % len(patterns)
        self.noise = 0.7 * torch.randn(count + patterns[0].numel(), generator=generator, dtype=torch.float32)
        self.offsets = torch.arange(count)
        self._repeated: Batch | None = None

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        if not self.constant:
            return self._generate(torch.as_tensor(indices, dtype=torch.long))
        if self._repeated is None or len(self._repeated) < len(indices):
            # Kept for later calls, which may need gradients even if this one is in inference mode.
            with torch.inference_mode(False):
                self._repeated = self._generate(torch.arange(len(indices)) % len(self))
        return self._repeated[: len(indices)]

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._generate(torch.tensor([range(len(self))[index]]))[0]

    def select(self, indices: Tensor, *, augment: bool) -> "SyntheticImages":
        chosen = copy.copy(self)
        chosen.targets, chosen.offsets, chosen._repeated = self.targets[indices], self.offsets[indices], None
        return chosen

    def _generate(self, indices: Tensor) -> Batch:
        labels, shape = self.targets[indices], self.patterns.shape[1:]
        noise = self.noise.unfold(0, shape.numel(), 1)[self.offsets[indices]].contiguous()
        return Batch(noise.view(-1, *shape).add_(self.patterns.index_select(0, labels), alpha=0.5), labels)


class SyntheticDataModule(ImageDataModule):
    """Noisy images in which the class shows, so that a network can learn them. Needs no files.

    >>> data = SyntheticDataModule(batch_size=8, channels=3, image_size=32)
    >>> next(iter(data.train_dataloader()))[0].shape
    torch.Size([8, 3, 32, 32])

    Args:
        data_dir: Unused. It is here so that one data module can stand in for another.
        batch_size: Training images per step, on each node or process.
        num_workers: Loader processes for each loader.
        num_classes: The classes have equal shares.
        channels: Of each image.
        image_size: The side of each image.
        train_size: The number of training images.
        val_size: The number of test images, which validation uses unless `val_split` is set.
        constant: Serve the same batch every time, at no cost, for timing. Do not change it in place.
    """

    def __init__(
        self,
        data_dir: str | os.PathLike | None = None,
        batch_size: int = 32,
        num_workers: int = 0,
        *,
        num_classes: int = 10,
        channels: int = 1,
        image_size: int = 28,
        train_size: int = 2048,
        val_size: int = 512,
        constant: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_dir, batch_size, num_workers, **kwargs)
        check_at_least(1, num_classes=num_classes, channels=channels, image_size=image_size)
        check_at_least(1, train_size=train_size, val_size=val_size)
        self.num_classes, self.channels, self.image_size = num_classes, channels, image_size
        self.train_size, self.val_size, self.constant = train_size, val_size, constant

    def load(self) -> tuple[LabelledImages, LabelledImages]:
        generator = torch.Generator().manual_seed(self.seed)
        shape = (2, self.num_classes, self.channels, PATTERN_SIDE, PATTERN_SIDE)
        blocks, texture = torch.randint(2, shape, generator=generator, dtype=torch.int8) * 2 - 1
        # Large blocks for networks that look at positions, and a fine texture for those that pool over the image.
        pixels = torch.arange(self.image_size)
        coarse, fine = pixels * PATTERN_SIDE // self.image_size, pixels % PATTERN_SIDE
        patterns = blocks[:, :, coarse][..., coarse] + texture[:, :, fine][..., fine]
        return (
            SyntheticImages(patterns, self.train_size, generator, self.constant),
            SyntheticImages(patterns, self.val_size, generator, self.constant),
        )
