"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), read from its IDX files."""

import gzip
import math
import os
import struct
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchvision.datasets import FashionMNIST

from litflock.common.errors import UsageError
from litflock.datamodules.base import ImageDataModule
from litflock.datamodules.batches import LabelledImages
from litflock.datamodules.download import Source, fetch
from litflock.datamodules.in_memory import InMemoryImages, Normalizer

SOURCE = Source("Fashion-MNIST", tuple(FashionMNIST.mirrors), dict(FashionMNIST.resources))
#: Where Debian's package `dataset-fashion-mnist` puts the files.
SYSTEM_COPY = Path("/usr/share/datasets/fashion-mnist")
SUBFOLDERS = ("", "FashionMNIST/raw", "raw", "FashionMNIST", "fashion-mnist", "fashion_mnist", "fmnist")
MAX_IDX_BYTES = 2**30


class FashionMNISTDataModule(ImageDataModule):
    """Grey 28-pixel images of clothes in 10 classes, without augmentation.

    With no `data_dir` it looks in `data`, then for the system's copy. What it does not find it downloads.

    >>> FashionMNISTDataModule(batch_size=32, val_split=0.1).num_classes
    10

    Args:
        data_dir: Holds the four files, packed or not, directly or in `FashionMNIST/raw`.
        batch_size: Training images per step, on each node or process.
        num_workers: Loader processes. None are needed: a batch is one slice of memory.
        download: Whether missing files may be downloaded.
    """

    num_classes, channels, image_size = 10, 1, 28
    classes = tuple(FashionMNIST.classes)

    def __init__(
        self,
        data_dir: str | os.PathLike | None = None,
        batch_size: int = 32,
        num_workers: int = 0,
        *,
        download: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_dir, batch_size, num_workers, **kwargs)
        self.download = download

    def prepare_data(self) -> None:
        self._files()

    def load(self) -> tuple[LabelledImages, LabelledImages]:
        files = self._files()
        return self._read(*files[:2]), self._read(*files[2:])

    def _files(self) -> list[Path]:
        """Training images and labels, then test images and labels."""
        folders = [self.data_dir / name for name in SUBFOLDERS] + [SYSTEM_COPY] * (not self._named_folder)
        for folder in folders:
            found = [path for name in SOURCE.files if (path := _find(folder, name))]
            if len(found) == len(SOURCE.files):
                return found
        self._refuse_a_tree(SOURCE.title, *folders)
        fetch(SOURCE, self.data_dir, allowed=self.download, advice=", or set data_dir to where they are")
        return [self.data_dir / name for name in SOURCE.files]

    def _read(self, image_file: Path, label_file: Path) -> InMemoryImages:
        images, labels = read_idx(image_file, dimensions=3), read_idx(label_file, dimensions=1)
        if images.shape[1:] != (self.image_size, self.image_size):
            raise UsageError(f"The images in {image_file} are not 28 by 28 pixels. Is it Fashion-MNIST's file?")
        if len(images) != len(labels) or int(labels.max()) >= self.num_classes:
            raise UsageError(
                f"{label_file} does not hold a label from 0 to 9 for each of the {len(images)} images "
                f"in {image_file.name}. Replace both files."
            )
        return InMemoryImages(images.unsqueeze(1), labels.long(), Normalizer([0.5], [0.5]))


def _find(folder: Path, packed_name: str) -> Path | None:
    plain = packed_name.removesuffix(".gz")
    # The name stored inside the archives has a dot, and some tools unpack into a folder of the archive's name.
    dotted = plain.replace("-idx", ".idx")
    candidates = (plain, packed_name, dotted, f"{dotted}.gz", f"{plain}/{plain}", f"{plain}/{dotted}")
    return next((folder / name for name in candidates if os.path.isfile(folder / name)), None)  # noqa: PTH113


def read_idx(path: Path, dimensions: int) -> Tensor:
    """Read an IDX file of bytes. Its content tells whether it is packed: browsers unpack without renaming."""
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            magic, *shape = struct.unpack(f">{1 + dimensions}I", stream.read(4 + 4 * dimensions))
            size = math.prod(shape)
            if magic != 0x800 + dimensions or size == 0:
                raise ValueError(f"it is not an IDX file of {'labels' if dimensions == 1 else 'images'}")
            if size > MAX_IDX_BYTES:
                raise ValueError(f"it declares {size:,} bytes, over the limit of {MAX_IDX_BYTES:,}")
            content = bytearray(size)
            # Reading on to the end also makes gzip compare its checksum.
            if stream.readinto(content) != size or stream.read(1):
                raise ValueError("its length differs from what its header says")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {error}. Delete it and get it again.") from None
    return torch.frombuffer(content, dtype=torch.uint8).view(shape)
