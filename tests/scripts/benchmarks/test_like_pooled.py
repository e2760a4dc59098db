"""The benchmark runs, keeps its record, and is the source of the documented tables. Its figures are not judged here."""

from pathlib import Path

import pytest
import torch

from litflock.common.errors import UsageError
from litflock.datamodules import SyntheticDataModule
from litflock.scripts.benchmarks.like_pooled import __main__ as benchmark
from litflock.scripts.benchmarks.like_pooled import images, text
from litflock.scripts.benchmarks.like_pooled.record import read_record

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture(autouse=True)
def keep_the_logs(monkeypatch):
    monkeypatch.setattr(benchmark, "silence_process", lambda: None)


def test_finished_runs_are_kept_and_pooled_training_takes_as_many_steps(tmp_path, monkeypatch, capsys):
    trainers, make = [], benchmark.bare_trainer
    monkeypatch.setattr(benchmark, "bare_trainer", lambda **options: trainers.append(make(**options)) or trainers[-1])
    monkeypatch.setattr(images, "NODE_BATCH", 2)
    monkeypatch.setattr(
        images, "FashionMNISTDataModule", lambda **options: SyntheticDataModule(train_size=20, val_size=4, **options)
    )
    arguments = ["--record", str(tmp_path / "record.json"), "--only", "pooled/LeNet-5/*/8/*", "auto/LeNet-5/*/ring8/*"]
    for _ in range(2):
        benchmark.main(arguments)
    assert [trainer.global_step for trainer in trainers] == [6, 6]
    (row,) = {line for line in capsys.readouterr().out.splitlines() if "LeNet-5 | Adam | ring of 8" in line}
    assert [bool(cell.strip()) for cell in row.split("|")[6:10]] == [True, True, False, False]


def test_text_leaves_out_indices_and_the_offensive_part(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "STEPS", 1)
    folder = tmp_path / "usr/share/games/fortunes"
    (folder / "off").mkdir(parents=True)
    with pytest.raises(UsageError, match="apt-get download"):
        text.read_windows(tmp_path)
    for name, letter in ("plain", b"a"), ("plain.dat", b"b"), ("off/rude", b"c"):
        (folder / name).write_bytes(letter * 9000)
    assert text.read_windows(tmp_path).unique().tolist() == [ord("a")]


def test_the_text_for_tuning_is_neither_trained_on_nor_from_the_test_set(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "STEPS", 2)
    monkeypatch.setattr(text, "read_windows", lambda _: torch.arange(2 * text.NODE_BATCH + 2 * text.TEST_WINDOWS))

    def windows(loader):
        return {int(window) for (window,) in loader.dataset}

    reported, tuned = (text.text_task(tmp_path, pooled=True, held_out=held_out)[1] for held_out in (False, True))
    scored = windows(tuned.test_dataloader())
    assert len(scored) == text.TEST_WINDOWS and min(scored) >= 2 * text.NODE_BATCH
    assert not scored & windows(reported.test_dataloader())


def test_the_documented_tables_are_the_record_s():
    page = (DOCS / "auto.md").read_text(encoding="utf-8")
    for table in benchmark.tables(read_record(DOCS / "figures/like-pooled.json")).split("\n\n"):
        assert table in page
