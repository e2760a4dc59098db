"""`litflock train --strategy burst` and `--background`."""

import json
from pathlib import Path

import pytest
import torch
from train_jobs import GOSSIP, TINY, refusal, train, weights

from litflock.scripts.cli import main

#: 100 images leave a last batch that is not full.
JOB = f"{TINY.replace('96', '100')} --epochs 2 --trainer.precision 64-true --trainer.gradient_clip_val 0.5"
HARVEST = "--background train_jobs.Net --harvest_warmup 0 --harvest_measure 2"


def make_plan(arch, devices):
    flags = f"--arch {arch} --channels 1 --image_size 8 --classes 3 --devices {devices} --global_batch 16"
    main(f"plan {flags} --bandwidth_gbps 100 --latency_us 0 --out plan".split())
    return json.loads(Path("plan/plan.json").read_text())


@pytest.mark.slow
def test_single_ddp_and_burst_see_the_same_samples_and_burst_resumes():
    train(f"{JOB} --batch_size 16 --schedule constant", "single")
    train(f"{JOB} --strategy ddp --devices 2 --schedule constant", "ddp")
    burst = f"{JOB} --strategy burst --devices 2 --widths 2 1 --schedule constant {HARVEST}"
    results = train(burst, "burst")
    assert (weights("ddp") - weights("single")).abs().max() < 1e-10
    assert (weights("burst") - weights("single")).abs().max() < 1e-10
    assert results["stage_devices"] == [2, 2, 2, 1, 1]
    assert results["harvest"]["idle_ms_per_step"] > 0
    assert torch.load("burst/background/background-rank1.ckpt", weights_only=True)["global_step"] > 0

    assert train(f"{burst} --epochs 3 --resume", "burst")["resumed_at_step"] == 12
    train(f"{JOB} --batch_size 16 --schedule constant --epochs 3 --resume", "single")
    assert (weights("burst") - weights("single")).abs().max() < 1e-10


def test_a_saved_plan_runs():
    plan = make_plan("train_jobs.Net", 2)
    results = train(f"{JOB} --strategy burst --devices 2 --plan plan/plan.json")
    assert results["stage_devices"] == [stage["devices"] for stage in plan["stages"]]
    assert results["predicted_step_seconds"] == plan["predicted"]["step_seconds"]


def test_harvesting_leaves_fused_gossip_as_it_is():
    train(f"{GOSSIP} --epochs 2", "alone")
    train(f"{GOSSIP} --epochs 2 {HARVEST}", "harvested")
    assert torch.equal(weights("alone"), weights("harvested"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--strategy burst --devices 2 --plan plan/plan.json", "for another network (resnet8"),
        ("--strategy burst --plan plan/plan.json", "is for 2 devices, but this run has 1"),
        ("--strategy burst --widths 2 1", "from 1 to the run's 1 devices"),
        ("--strategy burst --widths 1 --plan plan/plan.json", "not both"),
        ("--widths 1", "needs --strategy burst"),
        ("--background lenet55", "Did you mean 'lenet5'"),
    ],
)
def test_mistakes(capsys, flags, message):
    if "--plan" in flags:
        make_plan("resnet8", 2)
    assert message in refusal(capsys, f"train {JOB} {flags} --out run")
