import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from image_files import write_tree

from litflock.datamodules import DirichletDataModule, ImageNetDataModule
from litflock.datamodules.folders import index


@pytest.fixture
def listed(monkeypatch):
    """The folders that are listed, in order."""
    folders, entries = [], index.entries
    monkeypatch.setattr(index, "entries", lambda folder: folders.append(folder) or entries(folder))
    return folders


@pytest.fixture
def train(tmp_path, monkeypatch):
    """A small tree that counts as large and as long unchanged."""
    monkeypatch.setattr(index, "MIN_CACHED_FILES", 1)
    monkeypatch.setattr(index, "SETTLED_NS", -(10**9))
    return write_tree(tmp_path / "set") / "train"


def test_nodes_in_one_process_share_one_walk(tmp_path, listed):
    data = DirichletDataModule(ImageNetDataModule(write_tree(tmp_path), image_size=8), nodes=4, alpha=1.0)
    for stage in ("fit", "validate"):
        data.prepare_data()
        data.setup(stage)
        assert all(shard[0][0].shape == (3, 8, 8) for shard in data.train_dataloader().dataset.node_datasets)
    assert listed.count(tmp_path / "train/n01") == 1


def test_readers_that_start_together_share_one_walk(train, listed):
    with ThreadPoolExecutor(4) as pool:
        found = [files.tolist() for files in pool.map(index.list_images, [train] * 4)]
    assert found == [[f"n0{c}/image_{n}.JPEG".encode() for c in (1, 2, 3) for n in range(3)]] * 4
    assert listed.count(train / "n01") == 1


def test_a_change_is_seen_even_if_the_folders_time_is_set_back(train):
    index.list_images(train)
    before = (train / "n02").stat()
    time.sleep(0.05)
    (train / "n02/new.jpg").touch()
    os.utime(train / "n02", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert b"n02/new.jpg" in index.list_images(train)


def test_a_tree_that_has_just_changed_is_not_remembered(train, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "SETTLED_NS", 3600 * 10**9)
    index.list_images(train)
    assert list(tmp_path.rglob("*.npz")) == []


def test_a_damaged_or_unwritable_cache_only_costs_time(train, tmp_path, monkeypatch):
    expected = index.list_images(train).tolist()
    (cache,) = tmp_path.rglob("*.npz")
    cache.write_bytes(cache.read_bytes()[:100])
    assert index.list_images(train).tolist() == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    assert index.list_images(train).tolist() == expected
