import gzip
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from image_files import all_batches, md5, serving, write_fashion_mnist
from torchvision import datasets, transforms

from litflock.common.errors import UsageError
from litflock.datamodules import FashionMNISTDataModule, fashion_mnist
from litflock.datamodules.download import Source


def test_samples_are_those_of_torchvision(tmp_path):
    write_fashion_mnist(tmp_path / "FashionMNIST/raw", packed=False)
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    data = FashionMNISTDataModule(tmp_path)
    for ours, train in ((data.train_dataset, True), (data.val_dataset, False)):
        torch.testing.assert_close(list(ours), list(datasets.FashionMNIST(tmp_path, train, transform)))


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("inner", ["", "FashionMNIST/raw", "raw"])
def test_layouts_give_the_same_batches(tmp_path, monkeypatch, packed, inner):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_fashion_mnist(tmp_path / "clean")
    write_fashion_mnist(tmp_path / "mes données" / inner, packed)
    found, clean = FashionMNISTDataModule("~/mes données"), FashionMNISTDataModule(tmp_path / "clean")
    torch.testing.assert_close(all_batches(found), all_batches(clean), rtol=0, atol=0)


def test_files_that_a_browser_unpacked_or_renamed(tmp_path):
    written = write_fashion_mnist(tmp_path, packed=False)
    (tmp_path / "train-images-idx3-ubyte").rename(tmp_path / "train-images-idx3-ubyte.gz")
    (tmp_path / "train-labels-idx1-ubyte").rename(tmp_path / "train-labels.idx1-ubyte")
    assert FashionMNISTDataModule(tmp_path).train_labels.tolist() == written["train"][1].tolist()


def test_the_system_copy_serves_only_when_no_folder_is_named(tmp_path, monkeypatch):
    write_fashion_mnist(tmp_path / "system")
    monkeypatch.setattr(fashion_mnist, "SYSTEM_COPY", tmp_path / "system")
    assert len(FashionMNISTDataModule().train_dataset) == 20
    with pytest.raises(UsageError, match=r"Fashion-MNIST is not in .*typo.*Put train-images-idx3-ubyte\.gz"):
        FashionMNISTDataModule(tmp_path / "typo").prepare_data()
    assert not (tmp_path / "typo").exists()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-40], "ended before"),
        (lambda content: b"", "Cannot read"),
        (lambda content: b"<html>Please log in first</html>", "not an IDX file"),
        (lambda content: gzip.decompress(content)[:-1], "length differs"),
        (lambda content: struct.pack(">4I", 0x803, 2**31, 28, 28), "over the limit"),
        (lambda content: struct.pack(">4I", 0x803, 1, 28, 28) + bytes(784), "a label from 0 to 9 for each"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, cause):
    write_fashion_mnist(tmp_path)
    file = tmp_path / "train-images-idx3-ubyte.gz"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UsageError, match=cause) as error:
        FashionMNISTDataModule(tmp_path).setup()
    assert file.name in str(error.value)


@pytest.fixture
def server(tmp_path, monkeypatch, loopback_downloads):
    write_fashion_mnist(tmp_path / "server")
    sums = {name: md5(tmp_path / "server" / name) for name in fashion_mnist.SOURCE.files}
    with serving(tmp_path / "server") as (address, asked):
        monkeypatch.setattr(fashion_mnist, "SOURCE", Source("Fashion-MNIST", (f"{address}gone/", address), sums))
        yield asked


def test_many_readers_download_once_from_the_mirror_that_works(tmp_path, server):
    with ThreadPoolExecutor(4) as pool:
        sizes = list(pool.map(lambda _: len(FashionMNISTDataModule(tmp_path / "new").train_dataset), range(4)))
    assert sizes == [20] * 4
    assert sorted(path for path in server if "gone" not in path) == sorted(f"/{n}" for n in fashion_mnist.SOURCE.files)


def test_a_wrong_download_leaves_no_file(tmp_path, server):
    (tmp_path / "server/train-images-idx3-ubyte.gz").write_bytes(b"half")
    with pytest.raises(UsageError, match=r"checksum is wrong.*Put train-images"):
        FashionMNISTDataModule(tmp_path / "new").prepare_data()
    assert [path.name for path in (tmp_path / "new").iterdir() if path.suffix != ".lock"] == []


def test_downloads_can_be_turned_off(tmp_path, server, monkeypatch):
    with pytest.raises(UsageError, match="turned off"):
        FashionMNISTDataModule(tmp_path / "new", download=False).prepare_data()
    monkeypatch.setenv("LITFLOCK_OFFLINE", "1")
    with pytest.raises(UsageError, match="turned off"):
        FashionMNISTDataModule(tmp_path / "new").prepare_data()
    assert server == []
