"""Modules that keep state in ordinary ways, against N separate runs of plain Lightning."""

import random
from functools import partial

import pytest
from module_patterns import PATTERNS, Patterned
from plain_gossip import assert_close, gossip, train_loader, val_loader
from ranks import run_ranks
from separate_runs import separate_runs

NODES = 4


def under_gossip(names, fuse, devices=1):
    strategy = {"nodes": NODES, "fuse": fuse, "algorithm": "dsgd"}
    options = {"strategy": strategy, "devices": devices, "num_sanity_val_steps": 0}
    strategy = gossip(Patterned(names), train_loader(nodes=NODES), val_loader(), **options).strategy
    weights = strategy.map_nodes(lambda module: [each.detach().clone() for each in module.net.parameters()])
    return weights, strategy.node_metrics, strategy.fused


def assert_equal_runs(result, trainers):
    weights, logged, _ = result
    assert_close(weights, [list(trainer.lightning_module.net.parameters()) for trainer in trainers], 1e-9)
    for key in trainers[0].callback_metrics:
        assert logged[key] == pytest.approx([trainer.callback_metrics[key].item() for trainer in trainers], rel=1e-5)


def plain(names):
    return separate_runs(partial(Patterned, names), train_loader(nodes=NODES), val_loader())


@pytest.mark.parametrize("name", PATTERNS)
def test_each_pattern(name):
    assert_equal_runs(under_gossip([name], "auto"), plain([name]))


def mixes():
    """Three seeded mixes that share out the patterns, and one of them all in another order."""
    generator = random.Random(15)
    first, second = (generator.sample(sorted(PATTERNS), len(PATTERNS)) for _ in range(2))
    return [first[0::3], first[1::3], first[2::3], second]


def each_mix_on_two_processes():
    return [under_gossip(names, "auto", devices=2) for names in mixes()]


@pytest.mark.slow
def test_any_mix_of_patterns_fused_looped_and_on_two_processes():
    by_rank = run_ranks(each_mix_on_two_processes, 2)
    fused = 0
    for names, *on_ranks in zip(mixes(), *by_rank, strict=True):
        trainers, together = plain(names), under_gossip(names, "auto")
        for result in (under_gossip(names, fuse=False), together, *on_ranks):
            assert_equal_runs(result, trainers)
        fused += together[-1]
    assert fused >= 2
