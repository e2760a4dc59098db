"""What the image data modules share: the validation split and the loaders."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from litflock.common.errors import UsageError
from litflock.common.lightning import PortableDataModule
from litflock.datamodules.batches import LabelledImages, collate
from litflock.datamodules.folders.tree import holds_class_folders
from litflock.datamodules.sharding import evaluation_sampler

DEFAULT_DATA_DIR = "data"
SMALL_IMAGE = 64
SMALL_EVAL_BATCH = 500


class ImageDataModule(PortableDataModule):
    """The base of litflock's image data modules. A subclass sets the shape and implements `load`.

    >>> from litflock.datamodules import SyntheticDataModule
    >>> data = SyntheticDataModule(train_size=100, val_split=0.1)
    >>> data.num_classes, data.channels, data.image_size, len(data.train_labels), len(data.val_dataset)
    (10, 1, 28, 90, 10)

    Args:
        data_dir: The folder with the data. By default `data`.
        batch_size: Training images per step, on each node or process.
        num_workers: Loader processes for each loader.
        eval_batch_size: By default `batch_size`, but at least 500 for images of up to 64 pixels.
        val_split: The share of the training set to hold back for validation. With 0, validation uses the test set.
        seed: Chooses the images that are held back.
        drop_last: Leave out an epoch's last training batch if it is short.
    """

    num_classes: int
    channels: int
    image_size: int

    def __init__(
        self,
        data_dir: str | os.PathLike | None = None,
        batch_size: int = 32,
        num_workers: int = 0,
        *,
        eval_batch_size: int | None = None,
        val_split: float = 0.0,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        super().__init__()
        check_at_least(1, batch_size=batch_size, eval_batch_size=1 if eval_batch_size is None else eval_batch_size)
        check_at_least(0, num_workers=num_workers)
        if not 0 <= val_split < 1:
            raise UsageError(f"val_split is a share of the training set, from 0 to below 1, not {val_split}. Try 0.1.")
        self.data_dir = Path(DEFAULT_DATA_DIR if data_dir is None else data_dir).expanduser()
        self._named_folder = data_dir is not None
        self.batch_size, self.eval_batch_size, self.num_workers = batch_size, eval_batch_size, num_workers
        self.val_split, self.seed, self.drop_last = val_split, seed, drop_last
        self._splits: tuple[LabelledImages, LabelledImages, LabelledImages] | None = None

    def load(self) -> tuple[LabelledImages, LabelledImages | None]:
        """The whole training set, and the test set. With `val_split`, what is held back can stand in for that."""
        raise NotImplementedError

    def setup(self, stage: str | None = None) -> None:
        self._loaded()

    @property
    def train_dataset(self) -> LabelledImages:
        """The training set without what `val_split` holds back. Loads on first use, as do the other sets."""
        return self._loaded()[0]

    @property
    def val_dataset(self) -> LabelledImages:
        return self._loaded()[1]

    @property
    def test_dataset(self) -> LabelledImages:
        return self._loaded()[2]

    @property
    def train_labels(self) -> Tensor:
        """The label of each image in `train_dataset`."""
        return self.train_dataset.targets

    def train_dataloader(self) -> DataLoader[Any]:
        return self.loader(self.train_dataset, self.batch_size, shuffle=True, drop_last=self.drop_last)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader(self.val_dataset)

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader(self.test_dataset)

    def predict_dataloader(self) -> DataLoader[Any]:
        # Lightning shards predictions without padding by itself.
        return self.loader(self.test_dataset, self._evaluation_batch_size())

    def loader(self, dataset: Dataset[Any], batch_size: int, **options: Any) -> DataLoader[Any]:
        """A loader with this module's workers and quick collation. `options` go to `DataLoader`."""
        on_gpu = torch.cuda.is_available() if self.trainer is None else self.trainer.strategy.root_device.type == "cuda"
        own: dict[str, Any] = {"num_workers": self.num_workers, "collate_fn": collate, "pin_memory": on_gpu}
        # By keyword: Lightning cannot rebuild a loader whose batch size came by position.
        return DataLoader(dataset, batch_size=batch_size, **own | options)

    def _evaluation_loader(self, dataset: LabelledImages) -> DataLoader[Any]:
        return self.loader(dataset, self._evaluation_batch_size(), sampler=evaluation_sampler(dataset, self.trainer))

    def _evaluation_batch_size(self) -> int:
        return self.eval_batch_size or max(self.batch_size, SMALL_EVAL_BATCH if self.image_size <= SMALL_IMAGE else 1)

    def _refuse_a_tree(self, title: str, *places: Path) -> None:
        """Call before a download: whoever names a tree of images means those images."""
        for folder in (self.data_dir, *places) if self._named_folder else ():
            if holds_class_folders(folder):
                raise UsageError(
                    f"{folder} holds a folder of images per class, and not {title}'s own files. To train on those "
                    f"images, use `--dataset folder`, or ImageNetDataModule. To get {title}, name another data_dir."
                )

    def _loaded(self) -> tuple[LabelledImages, LabelledImages, LabelledImages]:
        if self._splits is None:
            train, test = self.load()
            train, val = self._hold_back(train) if self.val_split or test is None else (train, test)
            self._splits = train, val, val if test is None else test
        return self._splits

    def _hold_back(self, whole: LabelledImages) -> tuple[LabelledImages, LabelledImages]:
        held = round(self.val_split * len(whole))
        if not 0 < held < len(whole):
            raise UsageError(
                f"val_split={self.val_split} holds back {held} of {len(whole)} training images. "
                "Choose a share that leaves some on both sides."
            )
        order = torch.randperm(len(whole), generator=torch.Generator().manual_seed(self.seed))
        kept, held_back = order[held:].sort().values, order[:held].sort().values
        return whole.select(kept, augment=True), whole.select(held_back, augment=False)


def check_at_least(minimum: int, **settings: int) -> None:
    for name, value in settings.items():
        if value < minimum:
            raise UsageError(f"{name} must be at least {minimum}, not {value}.")
