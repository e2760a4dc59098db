"""What must hold for every entry of the registry."""

import math
import pickle

import numpy as np
import pytest
import torch
from jsonargparse import ArgumentParser
from lightning.pytorch.callbacks import ModelCheckpoint
from ranks import run_ranks
from rule_fixtures import (
    GOSSIP_RULES,
    Quadratic,
    SmallNetwork,
    fit_quadratic,
    problem,
    skewed_data,
    trainer_for,
    weights_of,
)

from litflock.common.errors import UsageError
from litflock.strategies import GossipStrategy
from litflock.strategies.gossip.algorithms import ALGORITHMS, GUT, Algorithm, algorithm_entry, build_algorithm
from litflock.strategies.gossip.net.channel import Channel

VARIANTS = ["dsgd:overlap=true", "relay:group=8", "relay:bits=5", "choco:compression=sign", "choco:fraction=0.1"]
RULES = [*GOSSIP_RULES, *VARIANTS]
NODES, STEPS, PARAMETERS = 4, 6, 203


def optimizer_momentum(rule):
    entry = algorithm_entry(rule)
    return 0 if entry.momentum_option else entry.momentum


def fit(rule, *, fuse=True, devices=1, resume=None, save=None):
    strategy = GossipStrategy(NODES, "ring", rule, fuse=fuse, seed=0)
    saving = {"enable_checkpointing": True, "callbacks": ModelCheckpoint(save, "{epoch}", save_top_k=-1)}
    trainer = trainer_for(strategy, max_epochs=2, devices=devices, **(saving if save else {}))
    trainer.fit(SmallNetwork(optimizer_momentum(rule), bias_lr=0.02), skewed_data(NODES), ckpt_path=resume)
    assert strategy.fused == fuse
    return weights_of(strategy), strategy.bytes_sent


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Each rule on one process: its weights, its bytes and a checkpoint from half-way."""
    folders = {rule: tmp_path_factory.mktemp("rule") for rule in RULES}
    return {rule: (*fit(rule, save=folder), folder / "epoch=0.ckpt") for rule, folder in folders.items()}


@pytest.mark.parametrize("rule", RULES)
def test_fused_equals_looped_and_a_resume_gives_the_same_bits(rule, alone):
    weights, sent, checkpoint = alone[rule]
    torch.testing.assert_close(fit(rule, fuse=False)[0], weights, atol=1e-12, rtol=0)
    resumed, resumed_sent = fit(rule, resume=checkpoint)
    assert torch.equal(resumed, weights) and resumed_sent == sent


@pytest.mark.slow
def test_several_processes_give_the_same_and_resume_from_one(alone):
    def job(checkpoints):
        return {rule: [fit(rule, devices=3, resume=start) for start in (None, checkpoints[rule])] for rule in RULES}

    found = run_ranks(job, 3, {rule: alone[rule][2] for rule in RULES})[0]
    for rule in RULES:
        for weights, sent in found[rule]:
            torch.testing.assert_close(weights, alone[rule][0], atol=1e-12, rtol=0, msg=rule)
            assert sent == alone[rule][1], rule


@pytest.mark.slow
def test_bytes_sent_is_what_the_transport_was_given():
    rules = [rule for rule in RULES if "all-reduce" not in rule]

    def job():
        post, given = Channel.post, []

        def counting(self, sends, *rest):
            given.extend(message.nbytes for message in sends.values())
            return post(self, sends, *rest)

        Channel.post, result = counting, {}
        for rule in rules:
            given.clear()
            result[rule] = fit(rule, devices=NODES, fuse=False)[1], sum(given)
        return result

    by_rank = run_ranks(job, NODES)
    for rule in rules:
        assert by_rank[0][rule][0] == [result[rule][1] for result in by_rank], rule


@pytest.mark.parametrize("rule", GOSSIP_RULES)
def test_traffic_is_what_the_registry_says(rule, alone):
    models = max(alone[rule][1]) / (STEPS * 2 * PARAMETERS * 8)
    expected = {"1": 1, "1 to 1.3": 1, "2": 2, "under 1": 2 * 132 / (PARAMETERS * 8)}.get(
        ALGORITHMS[rule].traffic, 3 / 4
    )
    # A weight, or a flag for each of the four tensors. The brake adds 21 values of 16 bits, and their weight.
    # The shared gradient has both, and three numbers at every eighth step.
    shared = (5 + 3 * math.ceil(STEPS / 8) / STEPS) * 3 / 4
    extra = {"push-sum": 1, "auto": 2 + 21 / 4 + 1, "gradient-all-reduce": shared}.get(rule, 0)
    assert models == pytest.approx(expected + extra / PARAMETERS)


@pytest.mark.parametrize("rule", GOSSIP_RULES)
def test_a_single_node_and_a_learning_rate_of_zero_do_no_harm(rule):
    for nodes in (1, 2):
        h, c, x0 = problem(nodes)
        module = Quadratic(x0, [0, 0, 0.1, 0, 0.1, 0.1], momentum=optimizer_momentum(rule))
        end = weights_of(fit_quadratic(h, c, module, algorithm=rule, final_rounds=2)).numpy()
        assert (h * (end - c) ** 2).sum() < (h * (x0 - c) ** 2).sum()


@pytest.mark.parametrize("rule", ALGORITHMS)
def test_a_rule_is_built_from_yaml_and_survives_pickling(rule):
    parser = ArgumentParser()
    parser.add_argument("--rule", type=Algorithm)
    path = f"litflock.strategies.gossip.algorithms.{ALGORITHMS[rule].rule.__name__}"
    built = parser.instantiate(parser.parse_string(f"rule: {{class_path: {path}}}")).rule
    assert pickle.loads(pickle.dumps(built)).name == rule
    assert algorithm_entry(path) == ALGORITHMS[rule]
    if option := ALGORITHMS[rule].momentum_option:
        assert build_algorithm(rule, **{option: 0.5}).settings()[option] == 0.5


@pytest.mark.parametrize(
    ("rule", "strategy", "optimizer", "message"),
    [
        ("gut", {"graph": "base-k"}, {}, "time-varying"),
        ("choco", {"graph": "ring:drop_links=0.1"}, {}, "time-varying"),
        ("relay", {"graph": "base-k"}, {}, "time-varying"),
        ("relay", {"graph": "directed-ring"}, {}, "undirected"),
        ("d2", {"graph": "exponential"}, {}, "undirected"),
        ("dsgd", {"graph": np.tile([[0.1], [0.2], [0.3], [0.4]], 4)}, {}, "Use 'push-sum'"),
        ("dsgd", {"graph": "directed-ring:drop_links=0.1"}, {}, "Use 'push-sum'"),
        ("qg-dsgdm", {}, {"momentum": 0.9}, "its own momentum"),
        ("momentum-tracking", {}, {"momentum": 0.9}, "its own momentum"),
        ("dpa", {}, {"optimizer": torch.optim.Adam}, "not Adam"),
        ("gut", {}, {"optimizer": torch.optim.Adam}, "not Adam"),
        ("gut", {}, {"momentum": 0.9, "dampening": 0.1}, "no dampening"),
        ("gradient-tracking", {"local_steps": 2}, {}, "local_steps=1"),
        ("relay", {"averaging_rate": 0.5}, {}, "no averaging rate"),
        ("choco:gamma=0.5", {"averaging_rate": 0.5}, {}, "γ twice"),
    ],
)
def test_what_does_not_suit_is_refused(rule, strategy, optimizer, message):
    h, c, x0 = problem(4)
    with pytest.raises(UsageError, match=message):
        fit_quadratic(h, c, Quadratic(x0, [0.1], **optimizer), algorithm=rule, **strategy)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("relai", "Did you mean 'relay'"),
        ("nowhere.Rule", "Cannot import"),
        ("torch.optim.SGD", "not an update rule"),
        (GUT, "an instance"),
        ("dsgd:scaling=0.1", "no option 'scaling'"),
        ("dsgd:overlap=maybe", "true or false"),
        ("gut:scaling=-1", "scaling"),
        ("gut:scaling=nan", "scaling"),
        ("qg-dsgdm:beta=1", "beta must be"),
        ("relay:bits=9", "from 2 to 8"),
        ("relay:group=7", "4, 8, 16 or 32"),
        ("relay:compression=sign", "does not suit"),
        ("choco:compression=sign,bits=2", "no option 'bits'"),
        ("choco:compression=zip", "Unknown compression"),
    ],
)
def test_a_wrong_name_or_option_is_refused(rule, message):
    with pytest.raises(UsageError, match=message):
        build_algorithm(rule)
