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
from litflock.datamodules.folders.index import IMAGE_SUFFIXES, list_images, subfolders
from litflock.datamodules.folders.levels import doubt_about

log = logging.getLogger("lightning.pytorch.litflock")
TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "test")
#: The splits are looked for this many levels below `data_dir`, while a level has at most so many folders.
MAX_NESTING, MAX_SIBLINGS = 3, 8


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
    """A training folder with a subfolder per class, and perhaps a validation folder.

    `class_depth` says which level of folders is the classes. With None it is the first, unless that looks wrong.
    """

    data_dir: Path
    train: Path
    val: Path | None
    class_depth: int | None = None

    @cached_property
    def classes(self) -> list[str]:
        folders = [self.train]
        for _ in range(self.class_depth or 1):
            folders = [folder / name for folder in folders for name in subfolders(folder)]
        if not folders:
            level = f" at depth {self.class_depth}" if self.class_depth else ""
            raise UsageError(
                f"{self.train} has no class folders{level}. Put each class's images in a folder of its own, "
                "unpacking any per-class .tar files."
            )
        return sorted({_composed(folder.name) for folder in folders})

    def check_class_count(self) -> None:
        """A single class would train to an accuracy of 100%."""
        if len(self.classes) == 1 and self.class_depth is None:
            raise self._wrong_level("there is only one")

    def check_level(self) -> None:
        if self.class_depth is None and (doubt := doubt_about(self.classes, self._train_files, self._val_files)):
            raise self._wrong_level(doubt)

    def train_listing(self) -> Listing:
        files = self._train_files
        folders = _folders_at(files, self.class_depth or 1)
        if loose := folders.count(""):
            log.warning(f"Leaving out {loose} images in {self.train} that lie in no class folder.")
        if empty := sorted(set(self.classes) - set(folders)):
            raise UsageError(f"In {self.train}, the class folder {empty[0]} holds no images. Fill it or remove it.")
        return self._labelled(self.train, files[np.array(folders) != ""], [name for name in folders if name])

    def val_listing(self) -> Listing | None:
        if self.val is None or (files := self._val_files) is None:
            return None
        if not len(files):
            raise UsageError(f"{self.val} holds no images. Fill it, or remove it and set val_split.")
        classes = _folders_at(files, self.class_depth or 1)
        # Tiny ImageNet keeps all its validation images in one folder of that name.
        no_class = {"", "images"} - set(self.classes)
        if loose := [index for index, name in enumerate(classes) if name in no_class]:
            found = flat_labels([os.fsdecode(name) for name in files[loose]], self.val, self.data_dir)
            for index, name in zip(loose, found, strict=True):
                classes[index] = _composed(name)
        if strangers := sorted(set(classes) - set(self.classes)):
            raise UsageError(
                f"{self.val} has the class {strangers[0]!r}, which {self.train} lacks. "
                "Add the class there, or remove its validation images."
            )
        return self._labelled(self.val, files, classes)

    @cached_property
    def _train_files(self) -> np.ndarray:
        return list_images(self.train)

    @cached_property
    def _val_files(self) -> np.ndarray | None:
        return None if self.val is None else list_images(self.val)

    def _wrong_level(self, doubt: str) -> UsageError:
        shown = ", ".join(self.classes[:3]) + ", ..." * (len(self.classes) > 3)
        return UsageError(
            f"The folders in {self.train} ({shown}) may not be the classes: {doubt}. Check data_dir. "
            "Set class_depth=1 if they are the classes, or class_depth=2 if the folders within them are."
        )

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


def find_nested_tree(data_dir: Path) -> Tree | None:
    """The tree that lies further down, as an unpacked archive leaves it. Its splits must never pass for classes."""
    level = [data_dir]
    for _ in range(MAX_NESTING):
        level = [folder / name for folder in level for name in subfolders(folder)]
        if len(level) > MAX_SIBLINGS:
            return None
        trees = [
            Tree(data_dir, train, _child(root, VAL_NAMES)) for root in level if (train := _child(root, TRAIN_NAMES))
        ]
        # Among classes, a lone `train` may well be a kind of vehicle.
        trees = [tree for tree in trees if tree.val or (len(level) == 1 and subfolders(tree.train))]
        if len(trees) > 1:
            raise UsageError(
                f"{data_dir} has several training folders, such as {trees[0].train} and {trees[1].train}. "
                "Set data_dir to the parent of the one that you mean, with a folder per class in it."
            )
        if trees:
            return trees[0]
    return None


def holds_class_folders(data_dir: Path) -> bool:
    """Whether this is a tree of images itself, and not merely a place for data sets."""
    if not data_dir.is_dir() or not os.access(data_dir, os.R_OK):
        return False
    root = _child(data_dir, TRAIN_NAMES) or data_dir
    folders = [path for path in sorted(root.glob("[!._]*")) if path.is_dir()][:MAX_SIBLINGS]
    return len(folders) > 1 and all(
        any(path.name.lower().endswith(IMAGE_SUFFIXES) for path in folder.glob("*")) for folder in folders
    )


def _child(root: Path, names: tuple[str, ...]) -> Path | None:
    present = {path.name.lower(): path for path in sorted(root.glob("*"))}
    for path in (present[name] for name in names if name in present):
        if path.is_symlink() and not path.exists():
            raise UsageError(f"The link {path} leads nowhere. Mount its target, or remove it.")
        if path.is_dir():
            return path
    return None


def _folders_at(files: np.ndarray, depth: int) -> list[str]:
    """Each path's folder at that depth, or "" for a file that lies in none."""
    heads = [path[: path.rfind(b"/") + 1] for path in files.tolist()]
    names = {head: _composed(os.fsdecode(b"".join(head.split(b"/")[depth - 1 : depth]))) for head in set(heads)}
    return [names[head] for head in heads]


def _composed(name: str) -> str:
    """macOS stores an accent apart from its letter, so one name can come in two spellings."""
    return unicodedata.normalize("NFC", name)
