import shutil
import unicodedata

import numpy as np
import pytest
import torch
from image_files import all_batches, md5, pack, picture, serving, write_tree
from scipy.io import savemat
from torchvision import datasets, transforms

from litflock.common.errors import UsageError
from litflock.datamodules import DirichletDataModule, ImageNetDataModule, ImagenetteDataModule, imagenet
from litflock.datamodules.download import Source

KAGGLE = "ILSVRC/Data/CLS-LOC"
TO_TENSOR = [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]


def batches(folder, module=ImageNetDataModule, **options):
    return all_batches(module(folder, batch_size=4, image_size=16, **options))


@pytest.fixture
def same_as_clean(tmp_path):
    clean = batches(write_tree(tmp_path / "clean"))
    return lambda *args, **options: torch.testing.assert_close(batches(*args, **options), clean, rtol=0, atol=0)


def test_evaluation_is_torchvisions(tmp_path):
    write_tree(tmp_path)
    steps = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), *TO_TENSOR])
    reference = datasets.ImageFolder(tmp_path / "val", steps)
    torch.testing.assert_close(list(ImageNetDataModule(tmp_path).val_dataset), list(reference))


def test_training_draws_torchvisions_crops_and_flips(tmp_path):
    write_tree(tmp_path)
    steps = transforms.Compose([transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), *TO_TENSOR])
    drawn = []
    for dataset in (ImageNetDataModule(tmp_path).train_dataset, datasets.ImageFolder(tmp_path / "train", steps)):
        torch.manual_seed(0)
        drawn.append(list(dataset))
    torch.testing.assert_close(*drawn, rtol=0, atol=2.1 / 255 / 0.224)


@pytest.mark.parametrize("val", ["val", "valid", "validation", "Val"])
@pytest.mark.parametrize("nesting", ["", KAGGLE])
def test_folder_names_and_nestings(tmp_path, monkeypatch, same_as_clean, val, nesting):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_tree(tmp_path / "mes données [2]" / nesting, val=val)
    same_as_clean("~/mes données [2]")


def test_symbolic_links_at_every_level_and_in_a_circle(tmp_path, same_as_clean):
    real, linked = write_tree(tmp_path / "real"), tmp_path / "linked"
    (linked / "train/n01").mkdir(parents=True)
    (linked / "val").symlink_to(real / "val")
    for target in [real / "train/n02", real / "train/n03", *(real / "train/n01").iterdir()]:
        (linked / target.relative_to(real)).symlink_to(target)
    (linked / "train/n01/again").symlink_to(linked / "train")
    (tmp_path / "root").symlink_to(linked)
    same_as_clean(tmp_path / "root")
    shutil.rmtree(real / "train/n02")
    with pytest.raises(UsageError, match="n02 leads nowhere"):
        batches(linked)


def test_class_names_with_spaces_and_with_accents_in_either_spelling(tmp_path, same_as_clean):
    root = write_tree(tmp_path / "set", classes=("a b", "café", "zèbre"))
    (root / "val/café").rename(root / "val" / unicodedata.normalize("NFD", "café"))
    same_as_clean(root)
    assert ImageNetDataModule(root).classes == ["a b", "café", "zèbre"]


def test_litter_is_never_a_class_or_an_image(tmp_path, same_as_clean):
    root = write_tree(tmp_path / "set")
    for folder in (root, root / "train", root / "val", root / "train/n01", root / "val/n02"):
        for name in (".ipynb_checkpoints", "__MACOSX"):
            (folder / name).mkdir()
            picture(0).save(folder / name / "copy.jpg")
        for name in (".DS_Store", "._name.jpg", "Thumbs.db", "notes.txt"):
            (folder / name).write_bytes(b"litter")
    same_as_clean(root)


def test_suffixes_in_any_case(tmp_path, same_as_clean):
    root = write_tree(tmp_path / "set")
    for file, suffix in zip(sorted((root / "train/n01").iterdir()), (".Jpg", ".jpeg", ".JPG"), strict=True):
        file.rename(file.with_suffix(suffix))
    same_as_clean(root)


def flatten(val):
    """Returns each image's class, in the order of the images' numbers."""
    classes = {}
    for file in sorted(val.glob("*/*"), key=lambda file: file.name):
        classes[file.stem] = file.parent.name
        file.rename(val / file.name)
    for name in set(classes.values()):
        (val / name).rmdir()
    return classes


def write_solution(folder, classes, separator=",", encoding="utf-8"):
    rows = [f"{image}{separator}{name} 1 2 3 4 {name} 5 6 7 8 " for image, name in reversed(classes.items())]
    text = "\r\n".join([f"ImageId{separator}PredictionString", *rows])
    (folder / "LOC_val_solution.csv").write_bytes(text.encode(encoding))


def write_devkit(folder, classes):
    # The devkit numbers the classes in an order of its own, and lists their ancestors too.
    numbers = {"n03": 1, "n01": 2, "n02": 3, "n00": 4}
    fields = [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("words", "O"), ("gloss", "O"), ("num_children", "O")]
    synsets = np.array([(number, name, "a", "b", 3 * (name == "n00")) for name, number in numbers.items()], fields)
    data = folder / "ILSVRC2012_devkit_t12/data"
    data.mkdir(parents=True)
    savemat(data / "meta.mat", {"synsets": synsets.reshape(-1, 1)})
    (data / "ILSVRC2012_validation_ground_truth.txt").write_text("".join(f"{numbers[c]}\n" for c in classes.values()))


def write_packed_devkit(folder, classes):
    write_devkit(folder, classes)
    pack(folder / "ILSVRC2012_devkit_t12", folder / "ILSVRC2012_devkit_t12.tar.gz")
    shutil.rmtree(folder / "ILSVRC2012_devkit_t12")


@pytest.mark.parametrize("place", ["", "ILSVRC", "ILSVRC/Data", KAGGLE])
@pytest.mark.parametrize("write_labels", [write_solution, write_devkit, write_packed_devkit])
def test_a_flat_val_takes_labels_from_any_folder_above(tmp_path, same_as_clean, write_labels, place):
    write_labels(tmp_path / "set" / place, flatten(write_tree(tmp_path / "set" / KAGGLE) / "val"))
    same_as_clean(tmp_path / "set")


@pytest.mark.parametrize(("separator", "encoding"), [(";", "utf-8-sig"), ("\t", "utf-16")])
def test_a_solution_that_a_spreadsheet_saved(tmp_path, same_as_clean, separator, encoding):
    root = write_tree(tmp_path / "set")
    write_solution(root, flatten(root / "val"), separator, encoding)
    same_as_clean(root)


def test_the_devkit_labels_a_part_of_val_by_the_images_numbers(tmp_path):
    write_devkit(tmp_path, flatten(write_tree(tmp_path) / "val"))
    (tmp_path / "val/ILSVRC2012_val_00000001.JPEG").unlink()
    assert ImageNetDataModule(tmp_path).val_dataset.targets.tolist() == [0, 1, 1, 2, 2]


def test_a_flat_val_without_all_its_labels(tmp_path):
    classes = flatten(write_tree(tmp_path) / "val")
    with pytest.raises(UsageError, match=r"val has images outside class folders.*Put LOC_val_solution\.csv"):
        batches(tmp_path)
    del classes["ILSVRC2012_val_00000002"]
    write_solution(tmp_path, classes)
    with pytest.raises(UsageError, match=r"solution\.csv has no label for 1 .*00000002\.JPEG"):
        batches(tmp_path)


def test_labels_follow_train_when_val_lacks_a_class(tmp_path):
    shutil.rmtree(write_tree(tmp_path) / "val/n01")
    assert ImageNetDataModule(tmp_path).val_dataset.targets.tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("removed", "cause"),
    [
        ("train/n02", "val has the class 'n02', which .*train lacks"),
        ("train/n02/*", "n02 holds no images"),
        ("train/*", "train has no class folders"),
        ("val/*", "val holds no images"),
        ("val", "no val folder .* set val_split"),
        ("train", "has no train folder"),
        ("../set", "There is no folder"),
    ],
)
def test_what_is_missing_is_named(tmp_path, removed, cause):
    for path in list(write_tree(tmp_path / "set").glob(removed)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(UsageError, match=cause):
        batches(tmp_path / "set")


def test_class_folders_alone_serve_with_val_split(tmp_path):
    data = ImageNetDataModule(write_tree(tmp_path) / "train", val_split=1 / 3)
    assert (len(data.train_dataset), len(data.val_dataset), len(data.test_dataset)) == (6, 3, 3)
    assert torch.equal(data.val_dataset[0][0], data.val_dataset[0][0])


def test_bad_images_are_named_or_skipped_and_counted(tmp_path, same_as_clean, caplog):
    root = write_tree(tmp_path / "set")
    picture(0, (200, 200)).save(root / "train/n01/cut.jpg")
    (root / "train/n01/cut.jpg").write_bytes((root / "train/n01/cut.jpg").read_bytes()[:-500])
    with pytest.raises(UsageError, match=r"n01/cut\.jpg: image file is truncated"):
        batches(root)
    (root / "train/n03/empty.jpg").touch()
    (root / "val/n02/gone.jpg").symlink_to(tmp_path / "nowhere")
    same_as_clean(root, on_bad_image="skip")
    assert "Skipped 2 bad of 11 images" in caplog.text
    assert "Skipped 1 bad of 7 images" in caplog.text


@pytest.mark.parametrize("module", [ImageNetDataModule, ImagenetteDataModule])
def test_a_dirichlet_split_decodes_nothing(tmp_path, module):
    for file in write_tree(tmp_path).rglob("*.JPEG"):
        file.write_bytes(b"")
    data = DirichletDataModule(module(tmp_path), nodes=3, alpha=0.1)
    data.setup("fit")
    assert [len(shard) for shard in data.train_dataloader().dataset.node_datasets] == [3, 3, 3]


def test_imagenette_unpacked_packed_or_downloaded(tmp_path, same_as_clean, monkeypatch, loopback_downloads):
    folder = write_tree(tmp_path / "unpacked/imagenette2-320")
    archive = pack(folder, tmp_path / "server/imagenette2-320.tgz")
    with serving(archive.parent) as (address, asked):
        editions = dict.fromkeys(
            imagenet.IMAGENETTE_EDITIONS, Source("Imagenette", (address,), {archive.name: md5(archive)})
        )
        monkeypatch.setattr(imagenet, "IMAGENETTE_EDITIONS", editions)
        renamed = pack(folder, tmp_path / "elsewhere/any name.tar.gz")
        for data_dir in (folder, folder.parent, renamed, archive.parent, tmp_path / "new", tmp_path / "new"):
            same_as_clean(data_dir, ImagenetteDataModule)
    assert asked == [f"/{archive.name}"]


def test_an_imagenette_archive_that_points_outside_leaves_nothing(tmp_path):
    folder = write_tree(tmp_path / "imagenette2")
    pack(folder, tmp_path / "data/imagenette2.tgz", [("imagenette2/../../escaped", None)])
    before = set(tmp_path.rglob("*"))
    with pytest.raises(UsageError, match="points outside"):
        ImagenetteDataModule(tmp_path / "data").prepare_data()
    assert {path for path in tmp_path.rglob("*") if path.suffix != ".lock"} == before
