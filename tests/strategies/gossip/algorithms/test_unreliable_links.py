"""Relaying over links that lose messages or deliver them late, and after a change of graph."""

import copy
import time

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from pooled_problems import Model, Point, fit, fit_pooled, mlp, node_losses, one_class_sites, pooled_loss, sites_at
from ranks import run_ranks
from rule_fixtures import Quadratic, fit_quadratic, problem, trajectory, weights_of
from torch import optim
from torch.nn import functional as F

from litflock.strategies.gossip.graphs import build_topology
from litflock.strategies.gossip.graphs.spanning import SpanningTree

LATE_BY_TWO = {"faults": "late=1,late_steps=2", "max_staleness": 2}


def adamw(module):
    return optim.AdamW(module.parameters(), 0.02)


def test_with_drop_out_relay_is_the_paper_s_algorithm():
    nodes, rates, graph = 6, [0.1] * 12, build_topology("ring:drop_links=0.3", 6)
    h, c, x0 = problem(nodes)
    tree = SpanningTree(build_topology("ring", nodes)).topology.matrix(0).toarray()
    links = [(i, j) for i in range(nodes) for j in range(nodes) if i != j and tree[i, j]]
    x, inbox, expected = np.tile(x0, (nodes, 1)), {}, []
    for index, rate in enumerate(rates):
        half, is_up = np.c_[x - rate * h * (x - c), np.ones(nodes)], graph.matrix(index).toarray()
        inbox = {
            (i, j): half[i] + sum(message for (k, to), message in inbox.items() if to == i and k != j)
            for i, j in links
            if is_up[j, i]
        }
        sums = np.array([half[i] + sum(each for (_, to), each in inbox.items() if to == i) for i in range(nodes)])
        expected.append(x := (sums[:, :-1] + (nodes - sums[:, -1:]) * x) / nodes)
    np.testing.assert_allclose(
        trajectory(h, c, Quadratic(x0, rates), algorithm="relay", graph=graph), expected, atol=1e-12
    )


def test_auto_learns_as_pooled_where_links_drop_out_and_the_final_rounds_agree():
    sites = one_class_sites(8, 400)
    ours, plain = (Model(mlp(), adamw, steps=100) for _ in "ab")
    strategy = fit(ours, sites, strategy={"graph": "ring:drop_links=0.2", "final_rounds": 25}, gradient_clip_val=5.0)
    assert node_losses(strategy, ours, sites).max() < pooled_loss(fit_pooled(plain, sites), sites) + 0.03
    assert weights_of(strategy).std(dim=0).max() < 1e-12


def test_the_gain_counts_the_delay_of_stale_messages():
    class Positions(Callback, list):
        def on_train_batch_end(self, trainer, module, *_):
            self.append(module.network.x.item())

    module, positions = Model(Point(), lambda m: optim.SGD(m.parameters(), 0.1), lambda x, _: x.mean()), Positions()
    fit(module, sites_at([0] * 5, [200] * 5), batch=1, strategy=LATE_BY_TWO, callbacks=[positions])
    assert positions[-1] - positions[-21] == pytest.approx(-0.1 * 20, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(("batch_norm", "bound"), [(False, 0.03), (True, 0.1)])
def test_auto_learns_from_stale_messages(batch_norm, bound):
    sites, module = one_class_sites(4, 960), Model(mlp(batch_norm), adamw, steps=120)
    target = pooled_loss(fit_pooled(copy.deepcopy(module), sites, batch=8), sites)
    corrected, uncorrected = (
        node_losses(fit(copy.deepcopy(module), sites, rule, 8, LATE_BY_TWO, gradient_clip_val=5.0), module, sites)
        for rule in ("auto", "relay")
    )
    assert corrected.max() < target + bound and uncorrected.min() > target + 5 * bound


def test_sums_that_start_again_do_not_shake_the_nodes():
    class Restart(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step % 20 == 0:
                step = trainer.strategy._fit.rule.step()
                step.link_state.clear()
                trainer.strategy.algorithm.restart(step)

    sites, options = one_class_sites(8, 360), {"strategy": {"max_staleness": 1}, "gradient_clip_val": 5.0}
    ours, unbroken = (Model(mlp(batch_norm=True), adamw, steps=90) for _ in "ab")
    runs = fit(ours, sites, callbacks=[Restart()], **options), fit(unbroken, sites, **options)
    assert node_losses(runs[0], ours, sites).max() < node_losses(runs[1], ours, sites).max() + 0.05


def distance_from_optimum(rule, steps=250, **options):
    """That of the worst node. At a steady rate, only a rule that cancels the skew brings it to 0."""
    h, c, start = problem(8)
    module = Quadratic(start, [0.3 if rule.startswith("relay") else 0.08] * steps)
    strategy = fit_quadratic(h, c, module, algorithm=rule, graph=options.pop("graph", "ring"), **options)
    return np.abs(weights_of(strategy).numpy() - (h * c).sum(0) / h.sum(0)).max()


@pytest.mark.slow
def test_relaying_finds_the_pooled_optimum_through_absences_and_delays():
    faults = {"faults": "nodes=[2,3,6],start=0.1,end=0.2,late=0.2,late_steps=2", "max_staleness": 2}
    for rule in ("relay", "relay:bits=4"):
        assert distance_from_optimum(rule, **faults) < 1e-4, rule
    # auto's gain follows the delay that each node measures, which jitters, so the skews do not quite cancel.
    for rule, dtype in ("auto", None), ("auto:bits=4", None), ("auto", "bfloat16"):
        assert distance_from_optimum(rule, message_dtype=dtype, **faults) < 0.01, rule
    assert distance_from_optimum("dsgd", **faults) > 0.1


def test_a_coded_change_waits_for_a_link_that_is_out():
    assert distance_from_optimum("relay:bits=4", graph="ring:drop_links=0.3") < 1e-4


@pytest.mark.parametrize("rule", ["dsgd", "relay", "auto", "auto:bits=4"])
def test_a_resume_with_a_node_away_and_messages_under_way_is_bit_for_bit(rule, tmp_path):
    def run(**options):
        late = {"faults": "nodes=[1],start=2,end=9,late=0.5,late_steps=3", "max_staleness": 3}
        return fit(Model(mlp(), adamw), one_class_sites(5, 24), rule, strategy=late, max_epochs=2, **options)

    whole = run(enable_checkpointing=True, callbacks=ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    resumed = run(resume=tmp_path / "epoch=0.ckpt")
    assert torch.equal(weights_of(resumed), weights_of(whole)) and resumed.bytes_sent == whole.bytes_sent


def fit_points(strategy, epochs, **options):
    """The pooled optimum is 1. Returns the worst node's distance from it."""
    module, sites = (
        Model(Point(), lambda m: optim.SGD(m.parameters(), 0.2), F.mse_loss),
        sites_at([9, -3, 0, -2], [10] * 4),
    )
    run = fit(module, sites, "relay:bits=4", 1, {"graph": "ring", **strategy}, max_epochs=epochs, **options)
    return (weights_of(run) - 1).abs().max()


def test_changes_that_a_resumed_run_cannot_deliver_leave_no_error_behind(tmp_path):
    fit_points(LATE_BY_TWO, 1, enable_checkpointing=True, callbacks=ModelCheckpoint(tmp_path, "early"))
    assert fit_points({"on_failure": "continue"}, 10, resume=tmp_path / "early.ckpt") < 1e-4


class Lagging(Callback):
    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_step // 5 + trainer.global_rank) % 2:
            time.sleep(0.02)


@pytest.mark.slow
def test_hosts_that_lag_take_each_change_once_and_their_checkpoint_resumes(tmp_path):
    def on_two_processes():
        saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        return fit_points({"max_staleness": 2}, 10, devices=2, enable_checkpointing=True, callbacks=[Lagging(), saving])

    assert max(run_ranks(on_two_processes, 2)) < 1e-3
    assert fit_points({"max_staleness": 2}, 10, resume=tmp_path / "epoch=0.ckpt") < 1e-4
