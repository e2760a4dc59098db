import os
import pickle
import struct
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from image_files import all_batches, md5, pack, serving, write_cifar

from litflock.common.errors import UsageError
from litflock.datamodules import CIFAR10DataModule, CIFAR100DataModule, DirichletDataModule, archives
from litflock.datamodules.download import Source

MODULES = {10: CIFAR10DataModule, 100: CIFAR100DataModule}
STATISTICS = {
    10: ([0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]),
    100: ([0.5071, 0.4867, 0.4408], [0.2675, 0.2565, 0.2761]),
}
FOLDERS = {
    (10, False): "cifar-10-batches-py",
    (10, True): "cifar-10-batches-bin",
    (100, False): "cifar-100-python",
    (100, True): "cifar-100-binary",
}


@pytest.mark.parametrize("classes", MODULES)
def test_pixels_and_labels_are_those_written(tmp_path, classes):
    *train, (pixels, labels) = write_cifar(tmp_path, classes)
    data = MODULES[classes](tmp_path)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in STATISTICS[classes])
    expected = [(torch.tensor(pixels) / 255 - mean) / std, torch.tensor(labels)]
    torch.testing.assert_close(next(iter(data.val_dataloader())), expected)
    assert data.train_labels.tolist() == [label for _, labels in train for label in labels]


@pytest.mark.parametrize("form", ["folder", "parent", "archive", "archive's parent", "plain tar", "unpacked twice"])
@pytest.mark.parametrize(("classes", "binary"), FOLDERS)
def test_layouts_give_the_same_batches(tmp_path, classes, binary, form):
    write_cifar(tmp_path / "clean", classes)
    folder = tmp_path / "mes données" / FOLDERS[classes, binary]
    write_cifar(folder, classes, binary)
    # The other set lies beside it, and its name starts the same way.
    write_cifar(folder.parent / FOLDERS[110 - classes, False], 110 - classes)
    stem = f"cifar-{classes}-{'binary' if binary else 'python'}"
    if form == "unpacked twice":
        write_cifar(tmp_path / "twice" / stem / folder.name, classes, binary)
    data_dir = {
        "folder": lambda: folder,
        "parent": lambda: folder.parent,
        "archive": lambda: pack(folder, tmp_path / "any name.tar.gz"),
        "archive's parent": lambda: pack(folder, tmp_path / "packed" / f"{stem}.tar.gz").parent,
        "plain tar": lambda: pack(folder, tmp_path / "packed" / f"{stem} (1).tar").parent,
        "unpacked twice": lambda: tmp_path / "twice",
    }[form]()
    found, clean = MODULES[classes](data_dir), MODULES[classes](tmp_path / "clean")
    torch.testing.assert_close(all_batches(found), all_batches(clean), rtol=0, atol=0)


def python2_pickle(batch):
    """The opcodes with which Python 2 wrote the published files, where all text is bytes."""

    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    data = batch[b"data"]
    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\x00K\x01\x87R(K\x03" + text(b"|") + b"NNN" + b"J\xff\xff\xff\xff" * 2
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85" + text(b"b") + b"\x87R(K\x01"
    array += b"M" + struct.pack("<H", len(data)) + b"M\x00\x0c\x86" + dtype + b"K\x00tb\x89" + text(data.tobytes())
    labels = b"](" + b"".join(b"K" + bytes([label]) for label in batch[b"labels"]) + b"e"
    return b"\x80\x02}(" + text(b"data") + array + b"tb" + text(b"labels") + labels + b"u."


def with_numpy_labels(batch):
    return pickle.dumps({"data": batch[b"data"], "labels": list(np.array(batch[b"labels"]))})


@pytest.mark.parametrize(
    "dump", [python2_pickle, with_numpy_labels, *(partial(pickle.dumps, protocol=number) for number in (0, 4, 5))]
)
def test_pickles_of_every_age(tmp_path, dump):
    write_cifar(tmp_path / "clean", binary=True)
    write_cifar(tmp_path / "other", dump=dump)
    found, clean = CIFAR10DataModule(tmp_path / "other"), CIFAR10DataModule(tmp_path / "clean")
    torch.testing.assert_close(all_batches(found), all_batches(clean), rtol=0, atol=0)


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("data_batch_2", pickle.dumps({"data": MakesFolder()}), "mkdir, but may hold only plain arrays"),
        ("data_batch_2", pickle.dumps({"data": np.array([None])}), "an array of object"),
        ("data_batch_2", pickle.dumps({"data": np.zeros((4, 3072), np.uint8)})[:999], "cut short"),
        ("data_batch_2", pickle.dumps([1, 2]), "does not hold 'data'"),
        ("data_batch_2", pickle.dumps({"data": np.zeros((2, 3072), np.uint8), "labels": [1]}), "one for each"),
        ("data_batch_2", None, "lacks"),
        ("test_batch.bin", bytes(3072), "cut short"),
        ("test_batch.bin", bytes([10]) + bytes(3072), "labels from 0 to 9"),
        ("test_batch.bin", b"", "labels from 0 to 9"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_nothing_in_it_runs(tmp_path, name, content, cause):
    write_cifar(tmp_path, binary=name.endswith(".bin"))
    (tmp_path / name).unlink()
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=cause) as error:
        CIFAR10DataModule(tmp_path).setup()
    assert name in str(error.value)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("member", [("../escaped", None), ("{tmp}/escaped", None), ("cifar/link", "../../escaped")])
def test_an_archive_that_points_outside_is_refused(tmp_path, member):
    write_cifar(tmp_path / "cifar")
    extra = [(member[0].format(tmp=tmp_path), member[1])]
    archive = pack(tmp_path / "cifar", tmp_path / "data/cifar-10-python.tar.gz", extra)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(UsageError, match="points outside"):
        CIFAR10DataModule(archive.parent).setup()
    assert set(tmp_path.rglob("*")) == before


def test_damaged_and_oversized_archives_are_named(tmp_path, monkeypatch):
    write_cifar(tmp_path / "cifar")
    archive = pack(tmp_path / "cifar", tmp_path / "cifar-10-python.tar.gz")
    whole = archive.read_bytes()
    flipped = whole[:20000] + bytes([whole[20000] ^ 1]) + whole[20001:]
    for content in (whole[: len(whole) // 2], b"", flipped):
        archive.write_bytes(content)
        with pytest.raises(UsageError, match=archive.name):
            CIFAR10DataModule(archive).setup()
    archive.write_bytes(whole)
    monkeypatch.setattr(archives, "MAX_FILE_BYTES", 1000)
    with pytest.raises(UsageError, match="over the limit of 1,000 bytes"):
        CIFAR10DataModule(archive).setup()


def test_missing_data_says_which_file_goes_where(tmp_path):
    with pytest.raises(UsageError, match=rf"not in {tmp_path}.*Put cifar-100-python\.tar\.gz from https://"):
        CIFAR100DataModule(tmp_path).prepare_data()


def test_a_download_is_kept_for_the_next_run(tmp_path, monkeypatch, loopback_downloads):
    write_cifar(tmp_path / "cifar")
    archive = pack(tmp_path / "cifar", tmp_path / "server/cifar-10-python.tar.gz")
    with serving(archive.parent) as (address, asked):
        source = Source("CIFAR-10", (address,), {archive.name: md5(archive)})
        monkeypatch.setattr(CIFAR10DataModule, "layout", replace(CIFAR10DataModule.layout, source=source))
        assert [len(CIFAR10DataModule(tmp_path / "new").train_dataset) for _ in range(2)] == [20, 20]
    assert asked == [f"/{archive.name}"]


@pytest.mark.parametrize("classes", MODULES)
def test_inside_a_dirichlet_split(tmp_path, classes):
    write_cifar(tmp_path, classes)
    inner = MODULES[classes](tmp_path)
    data = DirichletDataModule(inner, nodes=2, alpha=0.5)
    data.setup("fit")
    shards = data.train_dataloader().dataset.node_datasets
    labels = [label for shard in shards for _, label in shard.__getitems__(list(range(len(shard))))]
    assert sorted(labels) == sorted(inner.train_labels.tolist())
