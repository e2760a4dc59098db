"""CIFAR-10 from folders of images, shrunk and held in memory."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from litflock.common.atomic import atomic_path
from litflock.common.cache import cache_folder
from litflock.common.errors import UsageError

#: The share of the training set on which settings are tuned.
_HELD_OUT = 0.1


@cache
def images(folder: Path, pixels: int) -> TensorDataset:
    """Decoding takes as long as a short run, so the result is kept on disk."""
    if not folder.is_dir():
        raise UsageError(f"{folder} does not exist. Set data_dir to a folder with train/CLASS/ and test/CLASS/.")
    files = ImageFolder(folder, transforms.Compose([transforms.Resize(pixels), transforms.PILToTensor()]))
    key = hashlib.sha256(repr((folder.resolve(), folder.stat().st_mtime, files.samples, pixels)).encode())
    kept = cache_folder("like-pooled") / f"{key.hexdigest()[:16]}.pt"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(kept) as scratch:
            torch.save(torch.stack([image for image, _ in files]), scratch)
    return TensorDataset((torch.load(kept, weights_only=True) - 120.0) / 64, torch.tensor(files.targets))


class SmallCifar(LightningDataModule):
    """With `held_out`, a tenth of the training set is not trained on, and stands in for the test set."""

    def __init__(self, folder: Path, pixels: int, batch_size: int, held_out: bool) -> None:
        super().__init__()
        self._batch_size = batch_size
        self._train = images(folder / "train", pixels)
        if held_out:
            order = torch.randperm(len(self._train), generator=torch.Generator().manual_seed(0))
            parts = order.tensor_split([int(_HELD_OUT * len(order))])
            self._test, self._train = (TensorDataset(*self._train[part]) for part in parts)
        else:
            self._test = images(folder / "test", pixels)

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self._train, self._batch_size, shuffle=True, drop_last=True)

    def test_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self._test, 250)
