"""A level of folders that is not the classes never trains."""

from pathlib import Path

import numpy as np
import pytest
from image_files import picture
from PIL import Image

from litflock.common.errors import UsageError
from litflock.datamodules import (
    CIFAR10DataModule,
    CIFAR100DataModule,
    DirichletDataModule,
    FashionMNISTDataModule,
    ImageNetDataModule,
)


def put(*folders):
    for folder in folders:
        Path("set", folder).mkdir(parents=True, exist_ok=True)
        picture(0, (8, 8)).save(Path("set", folder, "0.png"))


def in_both(*folders):
    return [f"{split}/{folder}" for split in ("train", "val") for folder in folders]


@pytest.mark.parametrize("data_dir", ["set", "set/tiny-imagenet-200"])
def test_tiny_imagenet_as_it_unpacks(data_dir):
    put(*(f"tiny-imagenet-200/{folder}/images" for folder in ("train/n01", "train/n02", "val", "test")))
    val = Path("set/tiny-imagenet-200/val")
    picture(1, (8, 8)).save(val / "images/1.png")
    (val / "val_annotations.txt").write_text("0.png\tn02\t0\t0\t7\t7\n1.png\tn01\t0\t0\t7\t7\n")
    data = ImageNetDataModule(data_dir, image_size=8)
    assert (data.classes, len(data.train_dataloader().dataset)) == (["n01", "n02"], 2)
    listing = data.val_dataset.listing
    assert {listing.path(index).name: label for index, label in enumerate(listing.labels)} == {"0.png": 1, "1.png": 0}


@pytest.mark.parametrize(
    ("folders", "doubt"),
    [
        (in_both("images"), "only one"),
        (in_both("images/cat", "images/dog"), "images lie in folders below them"),
        (["archive/cat", "archive/dog"], "images lie in folders below them"),
        (["seg_train/cat", "seg_test/cat"], "splits of a data set"),
        (in_both("images", "masks"), "images and their annotations"),
        (in_both("a/abbey", "a/alley", "b/barn"), "images lie in folders below them"),
        (["oslo/cat", "oslo/dog", "bergen/cat", "bergen/dog"], "the same folders, such as cat"),
        (in_both("birds/owl", "birds/tit", "fish/cod"), "validation folder has the same folders"),
        ([*in_both("birds/owl", "birds/tit", "fish/cod"), "train/birds"], "validation folder has the same folders"),
        (["train/birds/owl", "train/birds/tit", "train/fish/cod"], "most images lie in folders below them"),
    ],
)
def test_another_level_is_refused(folders, doubt):
    put(*folders)
    data = ImageNetDataModule("set", val_split=0 if Path("set/val").exists() else 0.5)
    with pytest.raises(UsageError, match=f"may not be the classes: .*{doubt}.*class_depth"):
        DirichletDataModule(data, 1, 1.0).train_dataloader()


def test_class_depth_settles_it():
    put(*in_both("oslo/cat", "oslo/dog", "bergen/cat", "bergen/dog"))
    sites, animals = (ImageNetDataModule("set", class_depth=depth) for depth in (1, 2))
    assert (sites.classes, animals.classes) == (["bergen", "oslo"], ["cat", "dog"])
    for images in (animals.train_dataloader().dataset, animals.val_dataset):
        assert [images.listing.path(index).parent.name for index in range(4)] == ["cat", "cat", "dog", "dog"]
        assert images.targets.tolist() == [0, 0, 1, 1]


def test_a_class_may_hold_folders_of_its_own():
    put("train/ill/anna", "train/ill/ben", "train/well/cleo", "val/ill/dan", "val/well/eve")
    assert ImageNetDataModule("set").train_dataloader().dataset.targets.tolist() == [0, 0, 1]


def test_a_wrong_pixel_range_is_no_reason_to_skip_an_image():
    put(*in_both("cat", "dog"))
    Image.fromarray(np.full((8, 8), 255, np.int32)).save("set/val/cat/deep.tif")
    with pytest.raises(UsageError, match="Set pixel_range"):
        ImageNetDataModule("set", on_bad_image="skip").setup()
    data = ImageNetDataModule("set", on_bad_image="skip", pixel_range=[0, 255], image_size=8)
    assert data.val_dataset[1][0][0].unique().item() == pytest.approx((1 - 0.485) / 0.229)


@pytest.mark.parametrize("val_split", [0, 0.5])
@pytest.mark.parametrize("nesting", ["images", "archive/pets/images"])
def test_splits_further_down_are_found_and_never_taken_for_classes(nesting, val_split):
    put(*(f"{nesting}/{folder}" for folder in in_both("cat", "dog")))
    data = ImageNetDataModule("set", val_split=val_split)
    assert data.classes == ["cat", "dog"] and data.test_dataset.listing.root == Path("set", nesting, "val").absolute()


def test_splits_within_each_class_are_refused():
    put("cat/train", "cat/val", "dog/train", "dog/val")
    with pytest.raises(UsageError, match="several training folders"):
        ImageNetDataModule("set", val_split=0.5).prepare_data()


@pytest.mark.parametrize("kind", [CIFAR10DataModule, CIFAR100DataModule, FashionMNISTDataModule])
@pytest.mark.parametrize("folders", [in_both("cat", "dog"), ["cat", "dog"]])
def test_a_named_set_on_a_tree_of_images_points_to_folder(kind, folders):
    put(*folders)
    with pytest.raises(UsageError, match="--dataset folder"):
        kind("set", download=False).prepare_data()
    with pytest.raises(UsageError, match="was not downloaded"):  # a place that holds other sets
        kind(".", download=False).prepare_data()
