"""Gossip checkpoints of format 1 resume to the weights that the release itself reached from them."""

import pytest
import torch
from ranks import run_ranks
from stored_gossip import RUNS, OddModel, fit, outcome
from stored_jobs import litflock

#: Adam magnifies the rounding error in the gradient of a bias that BatchNorm cancels.
ROUNDING = 1e-8


def load(path):
    return torch.load(path, weights_only=True)


def assert_resumed(found, expected):
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=ROUNDING)
    assert found["bytes_sent"] == expected["bytes_sent"]


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_resumes_to_the_released_weights(name, stored):
    trainer = fit(name, 3, ckpt_path=stored / f"gossip/{name}.ckpt")
    assert_resumed(outcome(trainer), load(stored / "gossip/resumed.pt")[name])


def test_it_does_so_on_two_processes_too(stored):
    names = ("accumulating", "relay")

    def resume():
        return [outcome(fit(name, 3, ckpt_path=stored / f"gossip/{name}.ckpt", devices=2)) for name in names]

    for name, found in zip(names, run_ranks(resume, 2)[0], strict=True):
        assert_resumed(found, load(stored / "gossip/resumed.pt")[name])


def test_a_run_of_the_train_command_resumes_to_the_released_weights(copies):
    litflock("train --resume --epochs 2 --out run")
    torch.testing.assert_close(
        load("run/last.ckpt")["state_dict"], load("gossip/resumed.pt")["run"], rtol=0, atol=1e-11
    )


def test_the_stored_checkpoints_hold_the_hard_cases(stored):
    section = load(stored / "gossip/accumulating.ckpt")["gossip"]
    assert section["position"]["batch"] == 3 and all(node["grad"].any() for node in section["per_node"])
    assert load(stored / "gossip/relay.ckpt")["gossip"]["rule"]["link_state"]


@pytest.mark.parametrize("name", ["adamw", "weights-only"])
def test_the_average_loads_without_the_strategy(name, stored):
    module = OddModel.load_from_checkpoint(stored / f"gossip/{name}.ckpt", weights_only=True)
    nodes = load(stored / f"gossip/{name}.ckpt")["gossip"]["tensors"]["layers.1.weight"]
    torch.testing.assert_close(module.layers[1].weight, nodes.mean(dim=0).float())
