"""YAML files and command lines give each setting the value that was meant."""

from pathlib import Path

import pytest
from train_jobs import refusal, settings_of

from litflock.config.parser import read_config
from litflock.power.replay import ReplayConfig
from litflock.reports.report import ReportConfig
from litflock.scripts.recipes import SWEEPS, TRAINING
from litflock.serving.clients import read_clients
from litflock.serving.latency import LatencyConfig
from litflock.sweeps.grid import read_grid

LOOKALIKES = ["1.10", "007", "no", "1e3", "0x1F", "1_000", "2026-01-31", "12:30", ".inf"]


@pytest.mark.parametrize("text", LOOKALIKES)
def test_text_keeps_its_spelling_in_every_file_and_flag(text):
    Path("own.yaml").write_text(f"Out: {text}\nwandb-name: {text}\nseed: 010\n")
    for words in (["--config", "own.yaml"], ["--out", text, "--wandb_name", text, "--seed", "10"]):
        run, latency = settings_of(words), read_config(LatencyConfig, "latency", words)
        assert (run.out, run.wandb_name, run.seed) == (text, text, 10)
        assert (latency.out, latency.tracking.wandb_name, latency.workload.seed) == (text, text, 10)

    Path("sweep.yaml").write_text(f"out: {text}\ngrid:\n  data_dir: [{text}, b]\n")
    grid = read_grid(["--config", "sweep.yaml"], SWEEPS, TRAINING)
    assert (grid.own["out"], grid.config_at(grid.points()[0]).data.data_dir) == (text, text)

    Path("clients.yaml").write_text(f"clients:\n- arch: a\n  checkpoint: {text}\n")
    assert read_clients("clients.yaml")[0].workload.checkpoint == text
    report = read_config(ReportConfig, "report", [text, "--title", text])
    assert (report.runs, report.title) == ([text], text)


def test_an_alias_may_be_text_here_and_a_number_there():
    Path("own.yaml").write_text("seed: &seed 7\nout: *seed\npretrained: no\ntrainer: {plugins: {out: 1.10}}")
    config = settings_of(["--config", "own.yaml"])
    assert (config.seed, config.out, config.pretrained, config.trainer) == (7, "7", False, {"plugins": {"out": 1.1}})


BOMB = "[&a0 [x], " + ", ".join(f"&a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12)) + "]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer: 5\ntrainer.max_steps: 3", "sets both trainer and trainer.max_steps"),
        ("trainer: {max_steps: 2}\ntrainer.max_steps: 3", "sets both trainer and trainer.max_steps"),
        ("lr: &a [*a]", "over the limit of 100,000 values"),
        (f'lr: "{BOMB}"', "over the limit of 100,000 values"),
        ("trainer:\n\t- a: 1\n\t\tb: 2", "spaces, not tabs"),
        ("logger: wandb.", "--logger"),
        ("? [a]\n: 1", "line 1"),
    ],
    ids=lambda value: value[:24],
)
@pytest.mark.parametrize("command", ["train", "sweep --grid seed=0,1"])
def test_a_faulty_file_gets_a_message(capsys, command, text, message):
    Path("bad.yaml").write_text(text)
    assert message in refusal(capsys, f"{command} --config bad.yaml")


def test_aliases_in_a_flag_have_the_same_limit(capsys):
    assert "over the limit" in refusal(capsys, f"train --trainer.callbacks '{BOMB}'")


def test_a_flag_wins_over_a_file_that_follows_it_and_a_switch_leaves_an_operand_alone():
    Path("own.yaml").write_text("noise: 0.2\nout: there")
    config = read_config(ReplayConfig, "replay", ["--noise", "0.1", "--exhaustive", "a.csv", "--config", "own.yaml"])
    assert (config.noise, config.exhaustive, config.files, config.out) == (0.1, True, ["a.csv"], "there")
