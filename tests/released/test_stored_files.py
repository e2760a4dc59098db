"""What a release stored opens whole, and the same jobs still write every field that they wrote then."""

import copy
import csv
import json
import os
import shutil
from pathlib import Path

import pytest
import stored_jobs
import torch
from energy_jobs import fit, on_stand_in
from offline_wandb import offline_runs
from stored_jobs import TRAIN, Net, fit_classifier, harvester, key_paths, litflock, power_callbacks

from litflock.datamodules.partitioners import load_partition
from litflock.lit_models import ImageClassifier

#: The second folder has only the files whose fields differ from the first one's.
of_each_release = pytest.mark.parametrize("stored", ["format_1", "format_2"], indirect=True)


def content(path):
    path = Path(path)
    if path.suffix == ".ckpt":
        return torch.load(path, weights_only=True)
    return (
        json.loads(path.read_text()) if path.suffix == ".json" else list(csv.DictReader(path.read_text().splitlines()))
    )


def assert_same_fields(stored, *patterns):
    for pattern in patterns:
        files = list(stored.glob(pattern))
        assert files
        for old in files:
            assert key_paths(content(old)) - key_paths(content(old.relative_to(stored))) == set(), old.name


@pytest.mark.parametrize(
    "job, files",
    [
        ("partition", "split/*"),
        ("replay", "replay/*"),
        ("latency", "latency/*"),
        pytest.param("colocation", "colocation/**/*.*", marks=pytest.mark.slow),
    ],
)
def test_a_job_still_writes_every_field(job, files, stored):
    getattr(stored_jobs, f"write_{job}")()
    assert_same_fields(stored, files)


@of_each_release
def test_the_profiler_still_writes_every_field(stored):
    stored_jobs.write_profiler()
    assert_same_fields(stored, "profiler/*")


def test_a_seed_still_gives_the_stored_partition(stored):
    stored_jobs.write_partition()
    assert content("split/class_counts.csv") == content(stored / "split/class_counts.csv")
    assert [shard.tolist() for shard in load_partition(stored / "split/partition.json")] == content(
        "split/partition.json"
    )["indices"]
    litflock(f"train {TRAIN} --epochs 1 --partition {stored}/split/partition.json --out run")
    counts = [count for node in content("run/results.json")["partition"]["class_counts"] for count in node]
    assert counts == [int(row["samples"]) for row in content("split/class_counts.csv")]


def test_a_classifier_loads_with_its_weights_and_settings(stored):
    old = content(stored / "classifier.ckpt")
    module = ImageClassifier.load_from_checkpoint(stored / "classifier.ckpt", network=Net(3, 1, 4), weights_only=True)
    torch.testing.assert_close(module.state_dict(), old["state_dict"], rtol=0, atol=0)
    assert old["hyper_parameters"].items() <= module.hparams.items()


@of_each_release
def test_a_tracked_run_goes_on_under_its_wandb_id_and_keeps_its_history(stored, copies):
    litflock("train --resume --epochs 2 --out tracked")
    (run,) = offline_runs("tracked")
    assert run.info.run_id == content(stored / "tracked/wandb_run.json")["id"]
    results = content("tracked/results.json")
    assert results["resumed_at_step"] == 4
    assert results["history"][0].items() >= content(stored / "tracked/results.json")["history"][0].items()
    assert_same_fields(stored, "tracked/*.json", "tracked/*.csv")
    old, new = (content(folder / "tracked/last.ckpt")["litflock_train"] for folder in (stored, Path()))
    assert key_paths(old) <= key_paths(new)


@of_each_release
def test_a_stored_run_gives_the_stored_report(stored, copies):
    litflock("report tracked --out again")
    (old,), (new,) = content("summary/runs.csv"), content("again/runs.csv")
    assert old.items() <= new.items()


@of_each_release
def test_a_finished_sweep_is_taken_up_without_training(stored, copies):
    for table in Path("sweep").glob("*.csv"):
        table.unlink()
    litflock(stored_jobs.SWEEP)
    for name in ("sweep.csv", "cells.csv"):
        for old, new in zip(content(stored / "sweep" / name), content(f"sweep/{name}"), strict=True):
            assert old.items() <= new.items()
    assert_same_fields(stored, "sweep/sweep.json")


@of_each_release
def test_a_pool_shows_its_ended_jobs_and_their_logs(stored, copies, capsys):
    for folder in ("served", "served/jobs"):
        Path(folder).chmod(0o700)
    litflock("pool status served --json")
    for number, job in enumerate(json.loads(capsys.readouterr().out)["jobs"], 1):
        state = content(stored / f"served/jobs/00000{number}/state.json")
        assert {key: job[key] for key in state if key != "format_version"}.items() <= state.items()
    assert number == 2
    litflock("pool logs served 2")
    assert "stored_jobs.Absent" in capsys.readouterr().out


def test_the_background_model_resumes_with_its_run(stored, copies):
    old, harvesting, seen = content("harvest/background-rank0.ckpt"), harvester(), []
    harvesting.background.register_forward_pre_hook(lambda module, _: seen.append(copy.deepcopy(module.state_dict())))
    fit_classifier([harvesting], epochs=2, ckpt_path="harvest/foreground.ckpt")
    torch.testing.assert_close(seen[0], old["state_dict"], rtol=0, atol=0)
    new = content("harvest/background-rank0.ckpt")
    assert key_paths(old) <= key_paths(new)
    assert new["first_losses"] == old["first_losses"] and new["global_step"] > old["global_step"]


def test_a_profile_gives_the_stored_split(stored):
    shutil.copytree(stored / "gpu", "gpu")
    stored_jobs.write_split()
    assert_same_fields(stored, "power-split/*")
    old, new = (content(folder / "power-split/split.json") for folder in (stored, Path()))
    assert (new["power_limits"], new["joules"]) == (old["power_limits"], pytest.approx(old["joules"]))


def test_a_killed_job_s_record_and_the_energy_callbacks_states(stored, tmp_path):
    def job():
        records = Path(os.environ["LITFLOCK_STATE_DIR"], "power")
        records.mkdir(parents=True)
        shutil.copy(stored / "gpu/GPU-0abc-def.json", records)
        litflock("power restore --out gpu/restore")
        fit(power_callbacks(), ckpt_path=stored / "gpu/energy.ckpt", max_epochs=2).save_checkpoint("resumed.ckpt")

    _, (gpu,) = on_stand_in(tmp_path, job, {"limit": 200})
    assert gpu.limit == 260
    assert_same_fields(stored, "gpu/restore/*")
    old, new = (content(path)["callbacks"] for path in (stored / "gpu/energy.ckpt", "resumed.ckpt"))
    assert key_paths(old) <= key_paths(new)
    probes = zip(old["PowerLimitOptimizer"]["probes"], new["PowerLimitOptimizer"]["probes"], strict=False)
    assert all(before.items() <= after.items() for before, after in probes)
    before, after = (sum(states["EnergyMonitor"]["run"].values()) for states in (old, new))
    assert after == pytest.approx(2 * before, rel=0.15)
