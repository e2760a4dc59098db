"""Small images, held as uint8 and prepared a batch at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from litflock.datamodules.batches import Batch, Deferred, LabelledImages

CROP_PADDING = 4


class Normalizer:
    """Turns uint8 images `[batch, channels, height, width]` into `(x / 255 - mean) / std`."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        means, stds = (np.reshape(values, (-1, 1, 1)) for values in (mean, std))
        self.scale, self.shift = (1 / (255 * stds)).astype(np.float32), (-means / stds).astype(np.float32)

    def __call__(self, pixels: np.ndarray) -> Tensor:
        # With NumPy: on a busy machine, waking torch's threads takes far longer than this little arithmetic.
        images = torch.empty(pixels.shape, dtype=torch.float32, device="cpu")
        values = images.numpy()
        values[...] = pixels
        values *= self.scale
        values += self.shift
        return images


class InMemoryImages(LabelledImages):
    """uint8 images `[count, channels, height, width]`. `augment` crops with 4 pixels of padding, and flips."""

    def __init__(self, images: Tensor, targets: Tensor, normalize: Normalizer, augment: bool = False) -> None:
        self.images, self.targets, self.normalize, self.augment = images, targets, normalize, augment

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        # NumPy copies whole rows, with less overhead per call than torch.
        chosen = np.asarray(indices, dtype=np.int64)
        pixels = self.images.numpy().take(chosen, axis=0)
        if self.augment:
            pixels = crop_and_flip(pixels)
        return Batch(Deferred(pixels, self.normalize), torch.from_numpy(self.targets.numpy().take(chosen)))

    def select(self, indices: Tensor, *, augment: bool) -> "InMemoryImages":
        return InMemoryImages(self.images[indices], self.targets[indices], self.normalize, self.augment and augment)


def crop_and_flip(pixels: np.ndarray) -> np.ndarray:
    """torchvision's `RandomCrop(padding=4)` and `RandomHorizontalFlip()`, drawn per image from torch's generator."""
    count, channels, height, width = pixels.shape
    pad, offsets = CROP_PADDING, 2 * CROP_PADDING + 1
    top, left, flip = np.unravel_index(torch.randint(2 * offsets**2, (count,)).numpy(), (offsets, offsets, 2))
    padded = np.zeros((count, channels, height + 2 * pad, width + 2 * pad), dtype=np.uint8)
    padded[:, :, pad:-pad, pad:-pad] = pixels
    windows = sliding_window_view(padded, (height, width), axis=(2, 3))
    crops = windows[np.arange(count), :, top, left]
    flipped = np.flatnonzero(flip)
    crops[flipped] = crops[flipped, :, :, ::-1]
    return crops
