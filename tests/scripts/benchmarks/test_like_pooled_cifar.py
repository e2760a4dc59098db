"""The benchmark runs, keeps its record, and is the source of the documented table. Its figures are not judged here."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from litflock.scripts.benchmarks.like_pooled import cifar
from litflock.scripts.benchmarks.like_pooled.cifar_images import SmallCifar
from litflock.scripts.benchmarks.like_pooled.record import read_record

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture
def colours(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cifar, "NODES", 2)
    monkeypatch.setattr(cifar, "silence_process", lambda: None)
    noise = np.random.default_rng(0)
    for part, count in ("train", 40), ("test", 8):
        for name, colour in {"red": (200, 0, 0), "blue": (0, 0, 200)}.items():
            (folder := tmp_path / part / name).mkdir(parents=True)
            for index in range(count):
                pixels = noise.integers(50, size=(8, 8, 3)) + colour
                Image.fromarray(pixels.astype("u1")).save(folder / f"{index}.png")
    return ["--data_dir", str(tmp_path), "--record", str(tmp_path / "record.json"), "--seeds", "1"]


@pytest.mark.slow
def test_two_colours_are_learnt_and_no_run_is_made_twice(colours, monkeypatch, capsys):
    setting = cifar.Setting(label="Tiny", network="resnet8", pixels=8, length={"max_epochs": 12}, alphas=(0.1,))
    monkeypatch.setitem(cifar.PROTOCOLS, "small", {"tiny": replace(setting, options={"lr": 0.05})})
    for _ in range(2):
        cifar.main([*colours, "--only", "pooled/*", "no-graph/*", "one-hop/*"])
    lines = capsys.readouterr().out.splitlines()
    assert len([line for line in lines if "seed1" in line]) == 3
    assert lines[-1] == "| Tiny | 0.1 | 100.0 | 100.0 (+0.0) | 100.0 (+0.0) |"


@pytest.mark.slow
def test_the_papers_protocol_reads_the_original_files(colours, monkeypatch, tmp_path):
    (folder := tmp_path / "cifar-10-batches-bin").mkdir()
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        np.random.default_rng(0).integers(10, size=(2, 3073), dtype=np.uint8).tofile(folder / f"{name}.bin")
    setting = replace(cifar.PROTOCOLS["papers"]["resnet20-papers"], node_batch=2, length={"max_epochs": 1})
    monkeypatch.setitem(cifar.PROTOCOLS, "papers", {"short": setting})
    cifar.main([*colours, "--protocol", "papers", "--only", "pooled/*", "dsgd/*/alpha0.1/*"])
    record = read_record(tmp_path / "record.json")
    assert record["pooled/short/seed1"]["bytes_sent"] == 0 < record["dsgd/short/alpha0.1/seed1"]["bytes_sent"]


def test_the_held_out_images_are_neither_trained_on_nor_from_the_test_set(colours, tmp_path):
    def rows(loader):
        return {image.numpy().tobytes() for image, _ in loader.dataset}

    whole, tuned = (SmallCifar(tmp_path, 8, 4, held_out) for held_out in (False, True))
    trained, scored = rows(tuned.train_dataloader()), rows(tuned.test_dataloader())
    assert len(scored) == 8 and not trained & scored and trained | scored == rows(whole.train_dataloader())


def test_a_gap_is_to_the_pooled_run_of_the_same_seed():
    assert cifar.cell({1: 50.0, 2: 61.0}, {1: 53.0, 2: 60.0, 3: 10.0}) == "55.5 (−1.0; −3.0 to +1.0)"
    assert cifar.cell({1: 50.0, 2: None}, {}) == "diverged"


def test_the_documented_table_is_the_record_s():
    page = (DOCS / "auto.md").read_text(encoding="utf-8")
    assert cifar.table(read_record(DOCS / "figures/like-pooled-cifar.json")) in page
