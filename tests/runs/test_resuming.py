import csv
import json
from pathlib import Path

import pytest
import torch
from train_jobs import GOSSIP, TINY, fault, refusal, train, weights

DROPOUT = "--arch train_jobs.Net:dropout=0.3 --epochs 3 --trainer.log_every_n_steps 1"
SINGLE = f"{TINY} --batch_size 32 {DROPOUT}"
NODES = f"{GOSSIP} --algorithm qg-gutm {DROPOUT}"
OUTCOME = (
    "node_accuracy",
    "node_accuracy_final",
    "consensus_accuracy",
    "class_accuracy",
    "bytes_sent",
    "bytes_sent_final",
)


def assert_same_run(results, unbroken):
    assert torch.equal(weights("run"), weights("unbroken"))
    assert {key: results[key] for key in OUTCOME} == {key: unbroken[key] for key in OUTCOME}
    assert logged_losses("run") == logged_losses("unbroken")


def logged_losses(out):
    with Path(out, "metrics.csv").open() as file:
        return [(row["step"], row["train/loss"]) for row in csv.DictReader(file) if row["train/loss"]]


@pytest.mark.parametrize("flags", [SINGLE, NODES], ids=["single", "gossip"])
@pytest.mark.parametrize(("every", "dies_at", "resumes_at"), [(0, 5, 3), (2, 5, 4), (1, 2, 2), (0, 2, None)])
def test_a_broken_run_resumes_to_the_same_bits(flags, every, dies_at, resumes_at):
    unbroken = train(flags, "unbroken")
    with pytest.raises(RuntimeError, match="planned fault"):
        train(f"{flags} --checkpoint_every {every} {fault(dies_at)}")
    results = train(f"{flags} --resume")
    assert results["resumed_at_step"] == resumes_at
    assert [record["step"] for record in results["history"]] == [3, 6, 9]
    assert_same_run(results, unbroken)


@pytest.mark.parametrize("flags", [SINGLE, NODES], ids=["single", "gossip"])
@pytest.mark.parametrize("shorter", ["--epochs 1", "--trainer.max_steps 4"])
def test_a_finished_run_can_be_made_longer(flags, shorter):
    flags += " --schedule constant"
    unbroken = train(flags, "unbroken")
    train(f"{flags} {shorter}")
    results = train(f"{flags} --resume")
    assert [record["step"] for record in results["history"]] == [3, 6, 9]
    assert_same_run(results, unbroken)


@pytest.mark.parametrize("flags", [SINGLE, NODES], ids=["single", "gossip"])
def test_a_run_that_died_after_its_last_checkpoint_needs_only_its_folder(flags):
    unbroken = train(flags, "unbroken")
    train(flags)
    Path("run/results.json").unlink()
    assert_same_run(train("--resume"), unbroken)


def test_a_finished_run_is_kept(capsys):
    train(f"{GOSSIP} --epochs 2 --algorithm dsgd")
    files = {file: file.read_bytes() for file in Path("run").glob("[!.]*")}
    for flags, message in {
        "": "holds a finished run",
        "--resume --lr 0.5": "started with --lr 0.1 (now 0.5)",
        "--resume --algorithm qg-gutm": "started with --algorithm dsgd (now qg-gutm).",
        "--resume --trainer.precision 64-true": "--trainer.precision",
        "--resume --epochs 1": "cannot be shorter",
        "--overwrite --algorithm qg-gutm --scaling 0.9": "scaling",
    }.items():
        assert message in refusal(capsys, f"train {GOSSIP} --epochs 2 --algorithm dsgd --out run {flags}")
    train(f"{GOSSIP} --epochs 2 --resume")
    assert "finished already" in capsys.readouterr().out
    assert files == {file: file.read_bytes() for file in Path("run").glob("[!.]*")}
    assert train(f"{GOSSIP} --epochs 1 --overwrite")["steps"] == 3


def test_an_unfinished_run_is_kept_and_a_damaged_one_named(capsys):
    train(f"{TINY} --epochs 1")
    Path("run/results.json").unlink()
    assert "--resume" in refusal(capsys, f"train {TINY} --out run")
    assert "Resume it with --batch_size 8" in refusal(capsys, f"train {TINY} --out run --resume --batch_size 4")
    checkpoint = Path("run/last.ckpt")
    checkpoint.write_bytes(checkpoint.read_bytes()[:1000])
    assert "truncated" in refusal(capsys, f"train {TINY} --out run --resume")


def test_the_recorded_settings_repeat_the_run():
    Path("settings.json").write_text(json.dumps(train(NODES, "unbroken")["config"]))
    train("--config settings.json")
    train("--config unbroken/config.yaml", "again")
    assert torch.equal(weights("run"), weights("unbroken")) and torch.equal(weights("again"), weights("run"))


def test_a_checkpoint_that_went_through_a_scratch_file_resumes():
    unbroken = train(f"{NODES} --schedule constant", "unbroken")
    train(f"{NODES} --schedule constant --epochs 1 --sharded_checkpoints")
    assert_same_run(train("--resume --epochs 3"), unbroken)
