"""Signs that the first level of folders below `train` is not the classes."""

import os
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

_TRAIN_WORDS, _EVALUATION_WORDS = {"train", "training"}, {"val", "valid", "validation", "test", "testing"}
_IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages"}
_TARGET_FOLDERS = {"labels", "label", "masks", "mask", "annotations", "targets", "segmentationclass"}


def doubt_about(classes: Sequence[str], files: np.ndarray, val_files: np.ndarray | None) -> str | None:
    """Why these top folders may be something else, or None. The files' paths start with those folders."""
    words = [set(re.findall("[a-z]+", name.lower())) for name in classes]
    if (
        any(each & _TRAIN_WORDS for each in words)
        and any(each & _EVALUATION_WORDS for each in words)
        and len(words) <= 4
    ):
        return "they look like the splits of a data set"
    names = {name.lower() for name in classes}
    if names & _IMAGE_FOLDERS and names & _TARGET_FOLDERS:
        return "they look like images and their annotations"
    counts = _second_level(files)
    inner = Counter[bytes]()
    for (top, name), count in counts.items():
        inner[top] += count if name else -count
    # A stray image, such as a cover, does not make its folder a class.
    divided = {top for top, surplus in inner.items() if surplus > 0}
    below = {(top, name) for top, name in counts if name and top in divided}
    if len(below) <= len(divided):
        return None
    if len(divided) == len(classes) and (
        len(classes) == 1 or all(len(each) == 1 and each.isalpha() for each in classes)
    ):
        return f"the images lie in folders below them, such as {_shown(min(below))}"
    # The folders within a true class, such as patients or videos, are its own, and are not in both splits.
    repeated = {name for name, count in Counter(name for _, name in below).items() if count > 1}
    if len(repeated) > 1:
        return f"several of them hold the same folders, such as {os.fsdecode(min(repeated))}"
    if val_files is None:
        # Nothing tells subclasses from patients, and a random split would put each patient on both sides.
        mostly = 2 * sum(counts[folders] for folders in below) > counts.total()
        return f"most images lie in folders below them, such as {_shown(min(below))}" if mostly else None
    shared = below & _second_level(val_files).keys()
    if len({name for _, name in shared}) > 1:
        return f"the validation folder has the same folders below them, such as {_shown(min(shared))}"
    return None


def _second_level(files: np.ndarray) -> Counter[tuple[bytes, bytes]]:
    """The number of images under each path's first two folders. The second is empty for an image in the first."""
    counts = Counter[tuple[bytes, bytes]]()
    for folder, count in Counter(path.rpartition(b"/")[0] for path in files.tolist()).items():
        if folder:
            top, name, *_ = (folder + b"/").split(b"/")
            counts[top, name] += count
    return counts


def _shown(folders: tuple[bytes, bytes]) -> str:
    return os.fsdecode(b"/".join(folders))
