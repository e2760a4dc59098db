import csv
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from litflock.scripts.cli import main
from litflock.scripts.recipes import TRAINING
from litflock.sweeps.cells import Cell, Machine
from litflock.sweeps.grid import Grid

SMALL = "latency_models.Small"
DATA = "synthetic:train_size=64,val_size=16,image_size=4"
COMMON = ["--dataset", DATA, "--batch_size", "8", "--epochs", "2", "--out", "out", "--accelerator", "cpu"]


def sweep(*flags):
    main(["sweep", *COMMON, *flags])
    return list(csv.DictReader(Path("out/sweep.csv").read_text().splitlines()))


def results_of(pattern):
    return [json.loads(path.read_text()) for path in sorted(Path("out/cells").glob(f"{pattern}/results.json"))]


@pytest.mark.slow
def test_one_and_two_processes_with_a_failing_cell_and_a_kill(capsys):
    flags = ["--oversubscribe", "--grid", f"arch={SMALL}:fault=hold,after=10,{SMALL}:fault=crash", "devices=2,1"]
    # The cell on two processes makes 9 calls and finishes. The one on one process hangs in its second epoch.
    Path("hold").touch()
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1] / "support")}
    killed = subprocess.Popen([sys.executable, "-m", "litflock", "sweep", *COMMON, "--val_every", "0", *flags], env=env)
    try:
        while not Path("held").exists():
            assert killed.poll() is None
            time.sleep(0.2)
    finally:
        killed.kill()
        killed.wait()
    rank = int(Path("held").read_text())
    while psutil.pid_exists(rank) and psutil.Process(rank).status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.2)
    (finished,) = Path("out/cells").glob("*/results.json")
    written = finished.stat().st_mtime_ns
    Path("hold").unlink()

    two, one, *failed = sweep("--val_every", "0", *flags)
    printed = capsys.readouterr().out
    assert finished.stat().st_mtime_ns == written
    assert {each["processes"]: each["resumed_at_step"] for each in results_of("*")} == {2: None, 1: 8}
    assert [(row["status"], row["reason"]) for row in failed] == [("failed", "KeyError: 'the planted fault'")] * 2
    assert "1 of 4 cells are finished already" in printed and "speed-up" in printed
    assert float(two["speedup"]) == pytest.approx(float(two["samples_per_second"]) / float(one["samples_per_second"]))
    assert float(two["efficiency"]) == pytest.approx(float(two["speedup"]) / 2)
    assert float(two["communication_seconds"]) > float(one["communication_seconds"]) == 0
    parts = [float(two[f"{part}_seconds"]) for part in ("compute", "data", "communication", "other")]
    assert sum(parts) == pytest.approx(float(two["epoch_seconds"]))
    assert Path("out/sweep.png").exists() and Path("out/phases.png").exists()

    with pytest.raises(SystemExit):
        sweep(*flags)
    assert "holds a sweep with val_every 0" in capsys.readouterr().err


@pytest.mark.slow
def test_seeds_give_a_mean_and_a_spread_and_memory_is_marked():
    flags = ["--nodes", "2", "--fuse", "false", "--final_rounds", "0", "--grid", "seed=0,1"]
    fine, too_big = sweep(*flags, f"arch={SMALL},{SMALL}:fault=memory")
    losses = [results["history"][-1]["metrics"]["train/loss_epoch"] for results in results_of("*")]
    assert (fine["seeds"], too_big["status"], too_big["loss"]) == ("2", "out_of_memory", "")
    assert [float(fine["loss"]), float(fine["loss_std"])] == pytest.approx([np.mean(losses), np.std(losses, ddof=1)])
    assert float(fine["node_accuracy"]) == pytest.approx(np.mean([each["node_accuracy"] for each in results_of("*")]))
    assert [each["latency"]["steps"] for each in results_of("*")] == [4, 4]


def test_devices_that_are_not_there_are_marked():
    machine = Machine(cores=4, gpus=1, threads=2, oversubscribe=False)
    for settings, reason in [({"accelerator": "cpu", "devices": 3}, "6 cores"), ({"devices": 2}, "2 GPUs")]:
        cell = Cell(settings, Grid({}, {}, {}, TRAINING), Path("out"))
        cell.run(machine)
        assert cell.status == "unavailable" and f"It needs {reason}" in cell.reason


def test_a_mistake_in_every_cell_is_the_commands_error(capsys):
    with pytest.raises(SystemExit) as stop:
        sweep("--grid", "alpha=0,-1")
    assert stop.value.code == 2
    assert "--alpha must be above 0" in capsys.readouterr().err
    assert not Path("out").exists()
