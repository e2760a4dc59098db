"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), packed or not, in the Python or the binary edition."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.datasets import CIFAR10, CIFAR100

from litflock.common.errors import UsageError
from litflock.datamodules.archives import read_file, read_members
from litflock.datamodules.base import ImageDataModule
from litflock.datamodules.batches import LabelledImages
from litflock.datamodules.download import Source, fetch
from litflock.datamodules.in_memory import InMemoryImages, Normalizer
from litflock.datamodules.plain_pickle import load_plain

PIXELS = 3 * 32 * 32
ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """One CIFAR set's files. The binary edition's names end in `.bin`."""

    source: Source
    stem: str
    train_files: tuple[str, ...]
    test_file: str
    label_key: str
    #: Bytes before each binary record's pixels. The last is the label.
    label_bytes: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def editions(self) -> list[list[str]]:
        """The file names of each edition, with the test file last."""
        return [[name + suffix for name in (*self.train_files, self.test_file)] for suffix in ("", ".bin")]


def _source(title: str, dataset: type[CIFAR10]) -> Source:
    return Source(title, (dataset.url.removesuffix(dataset.filename),), {dataset.filename: dataset.tgz_md5})


class _CIFARDataModule(ImageDataModule):
    channels, image_size = 3, 32
    layout: Layout

    def __init__(
        self,
        data_dir: str | os.PathLike | None = None,
        batch_size: int = 32,
        num_workers: int = 0,
        *,
        augment: bool = True,
        download: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_dir, batch_size, num_workers, **kwargs)
        self.augment, self.download = augment, download

    def prepare_data(self) -> None:
        self._locate()

    def load(self) -> tuple[LabelledImages, LabelledImages]:
        place = self._locate()
        *train, test = (self._decode(content, name, place) for name, content in self._read(place).items())
        return self._dataset(train, augment=self.augment), self._dataset([test], augment=False)

    def _locate(self) -> Path:
        """The folder that holds the files, or else the archive."""
        if self.data_dir.is_file():
            return self.data_dir
        if self.data_dir.name.endswith(ARCHIVE_SUFFIXES) and not self.data_dir.exists():
            raise UsageError(f"The archive {self.data_dir} does not exist. Check the path.")
        near = [self.data_dir, *self._named_entries(self.data_dir)]
        near += [entry for folder in near[1:] for entry in self._named_entries(folder)]
        editions = self.layout.editions()
        present = {path: [name for edition in editions for name in edition if (path / name).is_file()] for path in near}
        whole = [path for path in near if any(set(edition) <= set(present[path]) for edition in editions)]
        archives = [path for path in near if path.name.endswith(ARCHIVE_SUFFIXES) and path.is_file()]
        # An incomplete folder comes last: reading it says which file it lacks.
        if found := whole or archives or [path for path in near if present[path]]:
            return found[0]
        self._refuse_a_tree(self.layout.source.title, *near)
        fetch(self.layout.source, self.data_dir, allowed=self.download, advice=", or set data_dir to where it is")
        return self.data_dir / next(iter(self.layout.source.files))

    def _named_entries(self, folder: Path) -> list[Path]:
        """The entries named after this set, as `cifar-10-batches-py` and `CIFAR10` are, and `cifar-100` is not."""
        squeezed = {path: path.name.lower().replace("-", "").replace("_", "") for path in sorted(folder.glob("[cC]*"))}
        stem = self.layout.stem
        return [path for path, name in squeezed.items() if name.startswith(stem) and not name.startswith(f"{stem}0")]

    def _read(self, place: Path) -> dict[str, bytes]:
        editions = self.layout.editions()
        names = {name for edition in editions for name in edition}
        packed = read_members(place, names) if place.is_file() else None
        present = {name for name in names if (place / name).is_file()} if packed is None else set(packed)
        edition = max(editions, key=lambda edition: len(present.intersection(edition)))
        if missing := [name for name in edition if name not in present]:
            raise UsageError(f"{place} lacks {', '.join(missing)}. Get all of {self.layout.source.title} again.")
        return {name: read_file(place / name) if packed is None else packed[name] for name in edition}

    def _decode(self, content: bytes, name: str, place: Path) -> tuple[np.ndarray, np.ndarray]:
        where = f"{name} in {place}" if place.is_file() else str(place / name)
        pixels, labels = (self._from_records if name.endswith(".bin") else self._from_pickle)(content, where)
        if not len(labels) or labels.min() < 0 or labels.max() >= self.num_classes:
            raise UsageError(
                f"{where} does not hold labels from 0 to {self.num_classes - 1}. "
                f"Get {self.layout.source.title}'s own file."
            )
        return pixels, labels

    def _from_records(self, content: bytes, where: str) -> tuple[np.ndarray, np.ndarray]:
        skip = self.layout.label_bytes
        if len(content) % (skip + PIXELS):
            raise UsageError(f"{where} is cut short: it is not whole records of {skip + PIXELS} bytes. Get it again.")
        records = np.frombuffer(content, dtype=np.uint8).reshape(-1, skip + PIXELS)
        return records[:, skip:], records[:, skip - 1]

    def _from_pickle(self, content: bytes, where: str) -> tuple[np.ndarray, np.ndarray]:
        batch = load_plain(content, where)
        try:
            fields = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
            pixels, labels = fields["data"], np.asarray(fields[self.layout.label_key])
            if pixels.dtype == np.uint8 and labels.dtype.kind in "iu" and pixels.shape == (*labels.shape, PIXELS):
                return pixels.reshape(-1, PIXELS), labels.reshape(-1)
        except (AttributeError, KeyError, ValueError):
            pass
        raise UsageError(
            f"{where} does not hold 'data', of {PIXELS} bytes an image, and '{self.layout.label_key}', one for each. "
            f"Get {self.layout.source.title}'s own file."
        )

    def _dataset(self, parts: list[tuple[np.ndarray, np.ndarray]], augment: bool) -> InMemoryImages:
        pixels, labels = (torch.from_numpy(np.concatenate(column)) for column in zip(*parts, strict=True))
        images = pixels.contiguous().view(-1, 3, 32, 32)
        return InMemoryImages(images, labels.long(), Normalizer(self.layout.mean, self.layout.std), augment)


class CIFAR10DataModule(_CIFARDataModule):
    """Colour 32-pixel images in 10 classes. Training images are cropped with 4 pixels of padding, and flipped.

    `data_dir` is the archive, the unpacked folder, or the parent of either. What is not there is downloaded,
    unless `download` is false. `augment=False` turns the crops and flips off.

    >>> CIFAR10DataModule("~/data", batch_size=128).num_classes
    10
    """

    num_classes = 10
    layout = Layout(
        source=_source("CIFAR-10", CIFAR10),
        stem="cifar10",
        train_files=tuple(f"data_batch_{number}" for number in range(1, 6)),
        test_file="test_batch",
        label_key="labels",
        label_bytes=1,
        mean=(0.4914, 0.4822, 0.4465),
        std=(0.2023, 0.1994, 0.2010),
    )


class CIFAR100DataModule(_CIFARDataModule):
    """Colour 32-pixel images in 100 classes, found and prepared as by `CIFAR10DataModule`.

    >>> CIFAR100DataModule("~/data", batch_size=128).num_classes
    100
    """

    num_classes = 100
    layout = Layout(
        source=_source("CIFAR-100", CIFAR100),
        stem="cifar100",
        train_files=("train",),
        test_file="test",
        label_key="fine_labels",
        label_bytes=2,
        mean=(0.5071, 0.4867, 0.4408),
        std=(0.2675, 0.2565, 0.2761),
    )
