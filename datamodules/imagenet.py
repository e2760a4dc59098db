"""ImageNet, Imagenette, and any other tree with a folder per class."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch.utils.data import DataLoader

from litflock.common.errors import UsageError
from litflock.common.options import checked_integer, checked_number
from litflock.common.registry import Registry
from litflock.datamodules.archives import unpack
from litflock.datamodules.base import ImageDataModule, check_at_least
from litflock.datamodules.batches import LabelledImages
from litflock.datamodules.download import Source, fetch
from litflock.datamodules.folders.dataset import FolderImages, Preparation
from litflock.datamodules.folders.decoding import MAX_PIXELS, PixelRange, without_bad_images
from litflock.datamodules.folders.tree import Listing, Tree, find_nested_tree, find_tree

KAGGLE_NESTING = "ILSVRC/Data/CLS-LOC"
IMAGENET_NESTINGS = (
    KAGGLE_NESTING,
    "Data/CLS-LOC",
    "CLS-LOC",
    "imagenet",
    f"imagenet/{KAGGLE_NESTING}",
    "tiny-imagenet-200",
)

_FAST_AI = ("https://s3.amazonaws.com/fast-ai-imageclas/",)
IMAGENETTE_EDITIONS: Registry[Source] = Registry(
    "Imagenette edition",
    {
        "full": Source("Imagenette", _FAST_AI, {"imagenette2.tgz": "fe2fc210e6bb7c5664d602c3cd71e612"}),
        "320px": Source("Imagenette", _FAST_AI, {"imagenette2-320.tgz": "3df6f0d01a2c9592104656642f5e78a3"}),
        "160px": Source("Imagenette", _FAST_AI, {"imagenette2-160.tgz": "e793b78cc4c9e9a4ccc0c1155377a412"}),
    },
)


class ImageNetDataModule(ImageDataModule):
    """ImageNet, or any tree with `train/CLASS/IMAGE` and `val/CLASS/IMAGE`. Labels follow the sorted class names.

    Training takes a random resized crop and a flip. Evaluation resizes to 256 and takes the central 224.

    >>> ImageNetDataModule("~/imagenet", batch_size=256, num_workers=8).image_size
    224

    Args:
        data_dir: Holds `train` and `val`, directly or in Kaggle's `ILSVRC/Data/CLS-LOC`.
        batch_size: Training images per step, on each node or process.
        num_workers: Loader processes. Decoding is slow, so give it several for each GPU.
        image_size: The side of the crops.
        augment: With False, training images are prepared as for evaluation.
        min_crop_area: The smallest share of an image that a training crop covers.
        on_bad_image: `error` stops at an image that cannot be read. `skip` tries them all first, and logs a count.
        max_pixels: A larger image counts as bad, and is not decoded.
        class_depth: Which level of folders below `train` is the classes. By default the first, unless that looks wrong.
        pixel_range: For 16-bit and 32-bit images, the values that stand for black and for white.
    """

    channels = 3

    def __init__(
        self,
        data_dir: str | os.PathLike | None = None,
        batch_size: int = 32,
        num_workers: int = 0,
        *,
        image_size: int = 224,
        augment: bool = True,
        min_crop_area: float = 0.08,
        on_bad_image: str = "error",
        max_pixels: int = MAX_PIXELS,
        class_depth: int | None = None,
        pixel_range: Sequence[float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_dir, batch_size, num_workers, **kwargs)
        check_at_least(1, image_size=image_size, max_pixels=max_pixels)
        if not 0 < min_crop_area <= 1:
            raise UsageError(f"min_crop_area is a share of the image, above 0 and up to 1, not {min_crop_area}.")
        if on_bad_image not in ("error", "skip"):
            raise UsageError(f"on_bad_image must be 'error' or 'skip', not {on_bad_image!r}.")
        self.image_size, self.on_bad_image = image_size, on_bad_image
        self.class_depth = None if class_depth is None else checked_integer("class_depth", class_depth, 1)
        self._preparation = Preparation(
            size=image_size,
            augment=augment,
            min_crop_area=min_crop_area,
            max_pixels=max_pixels,
            pixel_range=_checked_range(pixel_range),
        )

    @property
    def classes(self) -> list[str]:
        """The class folders' names, in the order of their labels."""
        return self._tree.classes

    @property
    def num_classes(self) -> int:  # type: ignore[override]
        return len(self.classes)

    def prepare_data(self) -> None:
        """Report a wrong folder before anything is indexed."""
        _ = self.classes

    def load(self) -> tuple[LabelledImages, LabelledImages | None]:
        # The small one first, since most mistakes are there.
        val = self._tree.val_listing()
        self._tree.check_level()
        test = None if val is None else self._images(val, replace(self._preparation, augment=False))
        return self._images(self._tree.train_listing(), self._preparation), test

    def train_dataloader(self) -> DataLoader[Any]:
        loader = super().train_dataloader()
        self._tree.check_class_count()
        return loader

    @cached_property
    def _tree(self) -> Tree:
        tree = replace(self._find_tree(), class_depth=self.class_depth)
        if tree.val is None and not self.val_split:
            raise UsageError(f"There is no val folder beside {tree.train}. Add one, or set val_split, as to 0.1.")
        return tree

    def _find_tree(self) -> Tree:
        if not self.data_dir.is_dir():
            raise UsageError(f"There is no folder {self.data_dir}. Set data_dir to the one that holds train and val.")
        if tree := find_tree(self.data_dir, IMAGENET_NESTINGS):
            return tree
        # `class_depth` with `val_split` says where the classes are, counted from `data_dir`.
        if (
            self._named_folder
            and not (self.class_depth and self.val_split)
            and (tree := find_nested_tree(self.data_dir))
        ):
            return tree
        if self.val_split and self._named_folder:
            return Tree(self.data_dir, self.data_dir, None)
        raise UsageError(
            f"{self.data_dir} has no train folder. Set data_dir to the folder that holds train and val, "
            "or, if it holds the class folders themselves, set val_split."
        )

    def _images(self, listing: Listing, preparation: Preparation) -> FolderImages:
        if self.on_bad_image == "skip":
            listing = without_bad_images(listing, preparation.max_pixels, preparation.pixel_range)
        return FolderImages(listing, preparation)


class ImagenetteDataModule(ImageNetDataModule):
    """fast.ai's ten easy ImageNet classes. Takes `ImageNetDataModule`'s keywords.

    >>> ImagenetteDataModule("~/data", batch_size=64, edition="160px", image_size=128).image_size
    128

    Args:
        data_dir: The archive, the unpacked folder, or the parent of either.
        batch_size: Training images per step, on each node or process.
        num_workers: Loader processes.
        edition: `full`, `320px` or `160px`. By default whichever is there, and `320px` for a download.
        download: Whether a missing archive may be downloaded.
    """

    def __init__(
        self,
        data_dir: str | os.PathLike | None = None,
        batch_size: int = 32,
        num_workers: int = 0,
        *,
        edition: str | None = None,
        download: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_dir, batch_size, num_workers, **kwargs)
        self.download = download
        self._editions = [IMAGENETTE_EDITIONS.canonical(edition)] if edition else ["320px", "full", "160px"]

    def _find_tree(self) -> Tree:
        if self.data_dir.is_file():
            return self._unpacked(self.data_dir)
        sources = [IMAGENETTE_EDITIONS[edition] for edition in self._editions]
        archives = [self.data_dir / name for source in sources for name in source.files]
        if tree := find_tree(self.data_dir, (*(archive.stem for archive in archives), "imagenette")):
            return tree
        if not any(archive.is_file() for archive in archives):
            self._refuse_a_tree(sources[0].title)
            fetch(sources[0], self.data_dir, allowed=self.download, advice=", or set data_dir to where it is")
        return self._unpacked(next(archive for archive in archives if archive.is_file()))

    def _unpacked(self, archive: Path) -> Tree:
        target = archive.with_name(archive.stem.removesuffix(".tar"))
        try:
            with FileLock(archive.parent / ".download.lock"):
                if not target.exists():
                    unpack(archive, target)
        except OSError as error:
            raise UsageError(f"Cannot unpack {archive}: {error}. Unpack it elsewhere and set data_dir.") from None
        if tree := find_tree(target, ()):
            return tree
        raise UsageError(f"{target} has no train folder. Remove it and {archive.name}, and get Imagenette again.")


def _checked_range(ends: Any) -> PixelRange | None:
    if ends is None:
        return None
    if not isinstance(ends, list | tuple) or len(ends) != 2:
        raise UsageError(f"pixel_range must be the values for black and for white, such as [0, 4095], not {ends!r}.")
    black = checked_number("pixel_range's black", ends[0], -math.inf, ends="()")
    return black, checked_number("pixel_range's white", ends[1], black, ends="()")
