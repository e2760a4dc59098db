"""Absences and delays on a schedule, against plain arithmetic."""

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from plain_gossip import Classifier, Shards, gossip, images, node_states, train_loader, val_loader
from rule_fixtures import Quadratic, fit_quadratic, problem, weights_of
from torch.utils.data import DataLoader

from litflock.common.errors import UsageError
from litflock.strategies import FaultSchedule, PeerError
from litflock.strategies.gossip.graphs import build_topology
from litflock.strategies.gossip.graphs.living import living_topology, nearest_living


def ring(nodes):
    eye = np.eye(nodes)
    return (eye + np.roll(eye, 1, 0) + np.roll(eye, -1, 0)) / 3


def test_the_living_close_the_ring_and_a_node_returns_as_its_neighbour():
    h, c, start = problem(6)
    x, momentum = np.tile(start, (6, 1)), np.zeros((6, 3))
    for step in range(9):
        if step == 6:
            x[[2, 3]], momentum[[2, 3]] = x[[1, 4]], momentum[[1, 4]]
        rows = [0, 1, 4, 5] if 3 <= step < 6 else list(range(6))
        momentum[rows] = 0.5 * momentum[rows] + (h * (x - c))[rows]
        x[rows] = ring(len(rows)) @ (x - 0.1 * momentum)[rows]
    faults = FaultSchedule(nodes=[2, 3], start=1 / 3, end=6)
    strategy = fit_quadratic(h, c, Quadratic(start, [0.1] * 9, momentum=0.5), faults=faults)
    np.testing.assert_allclose(weights_of(strategy), x, atol=1e-12)
    assert strategy.absences == [{"nodes": [2, 3], "from_step": 3, "to_step": 6}]
    assert strategy.bytes_sent == [steps * 2 * 24 for steps in (9, 9, 6, 6, 9, 9)]


def test_a_late_message_is_an_earlier_rounds():
    (h, c, start), faults, sent = problem(5), FaultSchedule(late=0.4, late_steps=2, seed=1), []
    x, late_messages = np.tile(start, (5, 1)), 0
    for step in range(10):
        sent.append(x - 0.1 * h * (x - c))
        # A stored run resumes under the same draws, so they are pinned here.
        is_late = np.random.RandomState([1, 1, step]).random_sample(5) < 0.4
        late_messages += is_late.sum()
        heard = np.stack([sent[max(0, step - 2 * late)][node] for node, late in enumerate(is_late)])
        x = ring(5) @ heard + (sent[-1] - heard) / 3
    strategy = fit_quadratic(h, c, Quadratic(start, [0.1] * 10), faults=faults, max_staleness=2)
    np.testing.assert_allclose(weights_of(strategy), x, atol=1e-12)
    assert 10 < late_messages < 30


def test_logs_validation_and_checkpoints_cover_the_living_and_all_resume():
    strategy = {"algorithm": "auto", "faults": "nodes=[1],start=2,end=7", "final_rounds": 4}
    options = {"strategy": strategy, "max_epochs": 2, "enable_checkpointing": True, "logger": CSVLogger(".")}
    trainer = gossip(module := Classifier(), val=val_loader(), callbacks=[ModelCheckpoint(".", "last")], **options)
    assert trainer.callback_metrics["gossip/live_nodes"] == 4 and np.isnan(trainer.strategy.node_metrics["val_loss"][1])
    assert "gossip/away_node1" in trainer.logger.experiment.metrics_keys
    for state in node_states(trainer):
        np.testing.assert_allclose(state["model.0.weight"], module.model[0].weight.detach(), atol=1e-12)
    sites = DataLoader(Shards([images(3, node) for node in range(5)]), 2)
    resumed = gossip(
        Classifier(), train_loader(), sites, "last.ckpt", strategy=strategy, max_epochs=3, val_check_interval=1
    )
    assert resumed.strategy.absences == [{"nodes": [1], "from_step": 2, "to_step": 7}]
    assert np.isfinite(resumed.strategy.node_metrics["val_loss"]).all()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from(["ring", "torus", "star", "tree", "base-k", "directed-ring"]),
    st.sets(st.integers(0, 15), min_size=2),
)
def test_the_graph_of_the_living_is_connected_and_keeps_the_mean(name, living):
    graph, living = build_topology(name, 16), sorted(living)
    smaller = living_topology(graph, living)
    assert smaller.nodes == len(living) and smaller.is_doubly_stochastic
    assert len(living) == 16 or nx.is_connected(nx.Graph(smaller.matrix(0)))
    donors = nearest_living(graph, living)
    assert donors.keys() == set(range(16)) - set(living) and set(donors.values()) <= set(living)


@pytest.mark.parametrize(
    ("strategy", "error", "message"),
    [
        ({"on_failure": "continue", "algorithm": "gut"}, UsageError, "The rule 'gut'"),
        ({"max_staleness": 1, "algorithm": "gradient-tracking"}, UsageError, "The rule 'gradient-tracking'"),
        ({"max_staleness": 1, "graph": "base-k"}, UsageError, "fixed neighbours"),
        ({"on_failure": "go on"}, UsageError, "stop, continue"),
        ({"min_nodes": 2}, UsageError, "on_failure='continue'"),
        ({"on_failure": "continue", "min_nodes": 6}, UsageError, "from 1 to 5"),
        ({"on_failure": "continue", "store": "nowhere"}, UsageError, "HOST:PORT"),
        ({"faults": "late=0.5"}, UsageError, "max_staleness=1"),
        ({"faults": "gone=0.5"}, UsageError, "no option 'gone'"),
        ({"faults": "nodes=[9]"}, UsageError, "names node 9"),
        ({"faults": "nodes=[0,1],start=1", "min_nodes": 4}, PeerError, "leaves 3 nodes"),
    ],
)
def test_what_cannot_work_is_refused(strategy, error, message):
    with pytest.raises(error, match=message):
        gossip(Classifier(), strategy=strategy)
