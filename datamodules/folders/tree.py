"""Finds the training and validation folders, and gives each image its label."""

import logging
import os
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from litflock.common.errors import UsageError
from litflock.datamodules.folders.flat_labels import flat_labels
from litflock.datamodules.folders.index import list_images, subfolders

log = logging.getLogger("lightning.pytorch.litflock")
TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "test")


@dataclass(frozen=True)
class Listing:
    """Image paths below `root`, as bytes, and their labels."""

    root: Path
    files: np.ndarray
    labels: np.ndarray

    def __getitem__(self, chosen: np.ndarray) -> "Listing":
        return Listing(self.root, self.files[chosen], self.labels[chosen])

    def path(self, index: int) -> Path:
        return self.root / os.fsdecode(self.files[index])


@dataclass(frozen=True)
class Tree:
    """A training folder with a subfolder per class, and perhaps a validation folder."""

    data_dir: Path
    train: Path
    val: Path | None

    @cached_property
    def classes(self) -> list[str]:
        if not (names := subfolders(self.train)):
            raise UsageError(
                f"{self.train} has no class folders. Put each class's images in a folder of its own, "
                "unpacking any per-class .tar files."
            )
        return sorted({_composed(name) for name in names})

    def train_listing(self) -> Listing:
        files = list_images(self.train)
        folders = _top_folders(files)
        if loose := folders.count(""):
            log.warning(f"Leaving out {loose} images that lie directly in {self.train}, in no class folder.")
        if empty := sorted(set(self.classes) - set(folders)):
            raise UsageError(f"The class folder {self.train / empty[0]} holds no images. Fill it or remove it.")
        return self._labelled(self.train, files[np.array(folders) != ""], [name for name in folders if name])

    def val_listing(self) -> Listing | None:
        if self.val is None:
            return None
        files = list_images(self.val)
        if not len(files):
            raise UsageError(f"{self.val} holds no images. Fill it, or remove it and set val_split.")
        classes = _top_folders(files)
        if loose := [index for index, name in enumerate(classes) if not name]:
            found = flat_labels([os.fsdecode(name) for name in files[loose]], self.val, self.data_dir)
            for index, name in zip(loose, found, strict=True):
                classes[index] = _composed(name)
        if strangers := sorted(set(classes) - set(self.classes)):
            raise UsageError(
                f"{self.val} has the class {strangers[0]!r}, which {self.train} lacks. "
                "Add the class there, or remove its validation images."
            )
        return self._labelled(self.val, files, classes)

    def _labelled(self, root: Path, files: np.ndarray, classes: list[str]) -> Listing:
        numbers = {name: number for number, name in enumerate(self.classes)}
        labels = np.array([numbers[name] for name in classes], dtype=np.int64)
        # By class, then name, so that a flat folder gives the batches of a sorted one.
        return Listing(root.absolute(), files, labels)[np.argsort(labels, kind="stable")]


def find_tree(data_dir: Path, nestings: tuple[str, ...]) -> Tree | None:
    """The tree in `data_dir`, or in the first of its `nestings` that has a training folder."""
    for root in (data_dir / nesting for nesting in ("", *nestings)):
        if root.is_dir() and (train := _child(root, TRAIN_NAMES)):
            return Tree(data_dir, train, _child(root, VAL_NAMES))
    return None


def _child(root: Path, names: tuple[str, ...]) -> Path | None:
    present = {path.name.lower(): path for path in sorted(root.glob("*"))}
    for path in (present[name] for name in names if name in present):
        if path.is_symlink() and not path.exists():
            raise UsageError(f"The link {path} leads nowhere. Mount its target, or remove it.")
        if path.is_dir():
            return path
    return None


def _top_folders(files: np.ndarray) -> list[str]:
    """The first folder of each path, or "" for a file that lies in none."""
    heads = [path[: path.find(b"/") + 1] for path in files.tolist()]
    names = {head: _composed(os.fsdecode(head[:-1])) for head in set(heads)}
    return [names[head] for head in heads]


def _composed(name: str) -> str:
    """macOS stores an accent apart from its letter, so one name can come in two spellings."""
    return unicodedata.normalize("NFC", name)
