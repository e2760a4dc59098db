"""Gossip checkpoints of format 2 resume to the weights that the release itself reached from them."""

import json
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from ranks import run_ranks
from stored_gossip import outcome
from stored_gossip_2 import EPOCHS, RUNS, WideModel, fit
from stored_jobs import GOSSIP, GOSSIP_RUNS, key_paths, litflock

from litflock.strategies.gossip.algorithms.auto import Auto
from litflock.strategies.gossip.site.records.section import in_latest_format

pytestmark = pytest.mark.parametrize("stored", ["format_2"], indirect=True)


def load(path):
    return torch.load(path, weights_only=True)


def assert_resumed(found, stored, name):
    expected = load(stored / "gossip/resumed.pt")[name]
    if name.startswith("auto"):
        # The release renormalized their batches. With a reference batch in its place, they go on to other weights.
        expected = outcome(fit(name, ckpt_path=stored / f"gossip/{name}.ckpt"))
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=1e-8)
    assert found["bytes_sent"] == expected["bytes_sent"]


@pytest.mark.parametrize("name", [name for name in RUNS if not name.startswith("auto")])
def test_the_same_script_resumes_to_the_released_weights(name, stored):
    assert_resumed(outcome(fit(name, ckpt_path=stored / f"gossip/{name}.ckpt")), stored, name)


@pytest.mark.parametrize("name", [name for name in RUNS if name.startswith("auto")])
def test_a_run_that_renormalized_its_batches_opens_whole_and_relays_on(name, stored, monkeypatch):
    path, starts, start_round = stored / f"gossip/{name}.ckpt", [], Auto.start_round
    monkeypatch.setattr(Auto, "start_round", lambda *args: starts.append(deepcopy(args[1].state)) or start_round(*args))
    trainer = fit(name, ckpt_path=path)
    records = in_latest_format(load(path)["gossip"], path)["nodes"]
    for key in "momentum", "brake", "own_statistics":
        # Node 2 is away in one of them.
        assert all(torch.equal(starts[0][key][node], records[node]["rule_state"][key]) for node in (0, 1))
    assert not {"own_statistics", "renormalization", "moments/others"} & starts[-1].keys()
    assert trainer.strategy.algorithm.choice.rule == "relay" and trainer.current_epoch == EPOCHS
    assert outcome(trainer)["weights"].isfinite().all()


@pytest.mark.parametrize("name", ["no-rule-star", "auto-clipped"])
def test_a_script_that_names_no_rule_or_graph_takes_the_stored_ones(name, stored):
    trainer = fit(name, ckpt_path=stored / f"gossip/{name}.ckpt", without=("algorithm", "graph"))
    assert_resumed(outcome(trainer), stored, name)


def test_they_resume_on_two_processes_too(stored):
    names = ("no-rule", "no-rule-sharded", "auto-sharded", "auto-adamw")

    def resume():
        return [outcome(fit(name, ckpt_path=stored / f"gossip/{name}.ckpt", devices=2)) for name in names]

    for name, found in zip(names, run_ranks(resume, 2)[0], strict=True):
        assert_resumed(found, stored, name)


@pytest.mark.parametrize(
    ("name", "flags"),
    [*((name, "") for name in GOSSIP_RUNS), ("run", GOSSIP)],
    ids=[*GOSSIP_RUNS, "the same command line"],
)
def test_a_run_of_the_train_command_resumes_to_the_released_weights(name, flags, stored, copies):
    litflock(f"train {flags} --resume --epochs 2 --devices 1 --out {name}")
    found, expected = load(f"{name}/last.ckpt")["state_dict"], load("gossip/resumed.pt")[name]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-11)
    old, new = (json.loads((folder / name / "results.json").read_text()) for folder in (stored, Path()))
    assert key_paths(old) <= key_paths(new)
    assert new["config"]["algorithm"] == old["config"]["algorithm"]


def test_the_stored_checkpoints_hold_the_hard_cases(stored):
    sections = {name: load(stored / f"gossip/{name}.ckpt")["gossip"] for name in RUNS}
    assert sections["no-rule"]["identity"]["algorithm"] == "dsgd" and sections["no-rule"]["position"]["epoch_is_over"]
    assert sections["no-rule"]["tensors"]["layers.0.weight"].stride(0) == 0
    assert set(sections["no-rule-sharded"]["shards"]["ranks"]) == {0, 1}
    assert {"brake", "square", "renormalization"} <= sections["auto-adamw"]["rule"]["state"].keys()
    assert sections["auto-absent"]["graph_changed"]
    assert sum("tensors" in node for node in sections["scaffold"]["nodes"]) == 2


@pytest.mark.parametrize("name", ["no-rule", "no-rule-sharded"])
def test_the_average_loads_without_the_strategy(name, stored):
    module = WideModel.load_from_checkpoint(stored / f"gossip/{name}.ckpt", weights_only=True)
    average = load(stored / f"gossip/{name}.ckpt")["state_dict"]["layers.1.weight"]
    torch.testing.assert_close(module.layers[1].weight, average.float())
