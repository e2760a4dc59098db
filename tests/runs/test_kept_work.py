"""What a kill, a full disk or a new default must not cost."""

import csv
import json
import os
import resource
import shlex
from pathlib import Path

import pytest
import torch
import yaml
from commands import run_command
from train_jobs import GOSSIP, TINY, fault, train, weights

from litflock.common import checkpoints
from litflock.pool.jobs import job_settings, new_job
from litflock.runs.flags import run_config
from litflock.scripts.cli import main


def logged(out):
    """The rows of metrics.csv. Times vary, and Lightning's epoch means begin again where a run resumes."""
    with Path(out, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [{key: "epoch" in key[1:] or cell for key, cell in row.items() if cell} for row in rows]


def killed_after_save(number):
    def prepare():
        usual, count = checkpoints.AtomicCheckpointIO.save_checkpoint, iter(range(1, 100))

        def save(*args, **kwargs):
            usual(*args, **kwargs)
            if next(count) == number:
                os._exit(9)

        checkpoints.AtomicCheckpointIO.save_checkpoint = save

    return prepare


@pytest.mark.parametrize("flags", [f"{TINY} --batch_size 32", GOSSIP])
def test_a_kill_just_after_a_checkpoint_costs_no_row(flags):
    flags += " --epochs 2 --checkpoint_every 2 --trainer.log_every_n_steps 2 --energy false"
    train(flags, "whole")
    for save in (1, 2):  # Inside the first epoch, and at its end.
        run_command(f"train {flags} --out {save}", status=9, prepare=killed_after_save(save))
        assert train(f"{flags} --resume", str(save))["resumed_at_step"] == save + 1
        assert logged(str(save)) == logged("whole")


def test_a_full_disk_gets_a_sentence_and_leaves_the_last_checkpoint():
    train(f"{TINY} --epochs 1")
    before = Path("run/last.ckpt").read_bytes()
    limit = len(before) // 2

    def prepare():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    said = run_command(
        "train --out run --resume --epochs 2 --quiet --schedule steps " + TINY, status=2, prepare=prepare
    )
    assert "Cannot write run/last.ckpt" in said and "Traceback" not in said
    assert Path("run/last.ckpt").read_bytes() == before and not list(Path("run").glob(".*partial"))


@pytest.mark.parametrize("folder", ["My Runs/it's $HOME", "-a"])
def test_the_suggested_command_runs_as_it_is_shown(folder, capsys):
    main(["train", *shlex.split(TINY), "--epochs", "1", f"--out={folder}"])
    program, *words = shlex.split(capsys.readouterr().out.rpartition("Show them with:")[2])
    assert (program, words[0]) == ("litflock", "report")
    assert [Path(word) for word in words[1:]] == [Path(folder)] and not words[1].startswith("-")


def test_the_default_rule_is_auto_with_the_pooled_optimizer():
    settings = train(f"{GOSSIP} --epochs 1")["config"]
    pooled = train(f"{TINY} --epochs 1", "pooled")["config"]
    assert (settings["algorithm"], settings["graph"]) == ("auto", None)
    names = ("optimizer", "lr", "momentum", "weight_decay", "schedule", "warmup")
    assert [settings[name] for name in names] == [pooled[name] for name in names]


def test_a_resume_that_names_no_rule_or_graph_keeps_the_stored_ones():
    named = f"{GOSSIP} --epochs 2 --algorithm dsgd --graph full"
    train(named, "whole")
    with pytest.raises(RuntimeError, match="planned fault"):
        train(f"{named} {fault(4)}")
    assert train(f"{GOSSIP} --epochs 2 --resume")["config"]["graph"] == "full"
    assert torch.equal(weights("run"), weights("whole"))


def test_a_resume_finds_the_default_folder_of_the_old_default_rule():
    main(["train", *shlex.split(GOSSIP), "--epochs", "1", "--algorithm", "dsgd"])
    (folder,) = Path("runs").iterdir()
    resume = {"dataset": shlex.split(TINY)[1], "arch": "train_jobs.Net", "nodes": 4, "resume": True}
    assert "-auto-" in run_config(resume).job.out
    settings = yaml.safe_load((folder / "config.yaml").read_text())
    del settings["description"]
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    for epochs in (2, 3):
        main(["train", *shlex.split(GOSSIP), "--epochs", str(epochs), "--resume"])
    assert list(Path("runs").iterdir()) == [folder]
    assert json.loads((folder / "results.json").read_text())["resumed_at_step"] == 6


def test_a_stored_job_keeps_the_default_rule_of_its_time():
    job = new_job({"nodes": 4})
    assert job_settings(job)["algorithm"] == "auto"
    del job["default_algorithm"]
    assert job_settings(job)["algorithm"] == "dsgd"
    assert "algorithm" not in job_settings(new_job({"nodes": 4, "resume": True, "out": "run"}))
    assert "algorithm" not in job_settings({"settings": new_job({})["settings"]})


def test_a_stored_sweep_keeps_the_default_rule_of_its_time():
    def rules():
        return [
            json.loads(file.read_text())["config"]["algorithm"] for file in sorted(Path("out").rglob("results.json"))
        ]

    run_command(f"sweep {GOSSIP} --epochs 1 --out out --grid seed=0")
    assert rules() == ["auto"]
    stored = json.loads(Path("out/sweep.json").read_text())
    del stored["default_algorithm"]
    Path("out/sweep.json").write_text(json.dumps(stored))
    run_command(f"sweep {GOSSIP} --epochs 1 --out out --grid seed=0,1")
    assert rules() == ["auto", "dsgd"]
    assert json.loads(Path("out/sweep.json").read_text())["default_algorithm"] == "dsgd"
