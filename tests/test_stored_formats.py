"""Files as format 1 wrote them still open. Never make them again: a new format gets a folder of its own."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from train_jobs import GOSSIP, train, weights

from litflock.callbacks.energy.profiles import read_profile
from litflock.datamodules.partitioners import load_partition
from litflock.scripts.cli import main
from litflock.strategies.burst import Plan, Profile, make_plan

RULE = "--algorithm relay:group=8 --schedule constant --warmup 0 --trainer.precision 64-true"


@pytest.fixture(autouse=True)
def stored():
    shutil.copytree(Path(__file__).parent / "data/format_1", ".", dirs_exist_ok=True)


def test_a_gossip_run_resumes():
    # The nodes' first weights come from torch's generator, as did those in the stored run.
    unbroken = train(f"{GOSSIP} {RULE} --epochs 2", "unbroken")
    resumed = train("--resume --epochs 2", "run")
    assert (resumed["resumed_at_step"], resumed["bytes_sent"]) == (3, unbroken["bytes_sent"])
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=1e-3)


def test_results_are_reported():
    main(["report", "run"])
    accuracy = json.loads(Path("run/results.json").read_text())["consensus_accuracy"]
    assert str(accuracy) in Path("report/runs.csv").read_text()


def test_a_plan_follows_from_its_profile():
    plan = make_plan(Profile.load("plan/profile.json"), devices=2, global_batch=8)
    assert Plan.load("plan/plan.json").stages == plan.stages


def test_a_partition():
    assert sorted(index for shard in load_partition("partition.json") for index in shard) == list(range(96))


def test_a_power_profile():
    probes = read_profile("power-profile.json").probes
    assert probes[0].limits == {"Stand-in": 300} and probes[0].time == pytest.approx(0.023)


def test_a_queue(capsys):
    Path("pool").chmod(0o700)
    main(["pool", "status", "pool", "--json"])
    assert [job["state"] for job in json.loads(capsys.readouterr().out)["jobs"]] == ["cancelled", "queued"]
