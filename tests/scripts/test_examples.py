import re
import runpy
import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest
import torch
from offline_wandb import offline_runs
from ranks import run_alone, run_ranks


def run_example(name, *arguments):
    before, sys.argv = sys.argv, [name, *arguments]
    try:
        runpy.run_module(f"litflock.scripts.examples.{name}", run_name="__main__")
    finally:
        sys.argv = before


def test_everything_together():
    run_alone(run_example, "everything_together")
    (run,) = offline_runs(".")
    assert run.values("val/acc_consensus")[-1] > 0.3
    assert run.values("latency/p99_ms") and run.values("gossip/bytes_sent")


@pytest.mark.parametrize(
    ("name", "sign"), [("energy", "Trained"), ("power", "Trained"), ("latency", "p99"), ("window", "Trained")]
)
def test_each_callback_alone(name, sign, capsys):
    run_example("one_callback", name)
    output = capsys.readouterr().out
    assert sign in output and "128 steps" in output
    assert name != "window" or list(Path("traces").iterdir())


def test_the_harvester_alone():
    run_ranks(lambda: run_example("one_callback", "harvest"), 2)
    assert len(list(Path().rglob("background-rank*.ckpt"))) == 2


@pytest.mark.slow
def test_text_on_one_process_and_under_torchrun(capsys):
    run_example("text_sites")
    (alone,) = re.findall(r"loss ([\d.]+) or less", capsys.readouterr().out)
    assert float(alone) < 1.5
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", "-m", "litflock.scripts.examples.text_sites"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(re.findall(r"loss ([\d.]+) or less", result.stdout)[0]) == pytest.approx(float(alone), abs=0.02)


def test_a_users_own_cli():
    run_example("own_cli", "fit", "--config", str(resources.files("litflock.scripts.examples") / "own_cli.yaml"))
    (path,) = Path().rglob("*.ckpt")
    identity = torch.load(path, weights_only=True)["gossip"]["identity"]
    assert (identity["nodes"], identity["algorithm_settings"]) == (4, {"scaling": 0.01})
