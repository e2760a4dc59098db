import json
from pathlib import Path

import numpy as np
import pytest
from ranks import run_ranks
from rule_fixtures import Quadratic, fit_quadratic, problem, trajectory

from litflock.common.errors import UsageError
from litflock.strategies import GUT
from litflock.strategies.gossip.algorithms import gut_stability
from litflock.strategies.gossip.graphs import build_topology

# Made by running the authors' code (aparna-aketi/global_update_tracking, 7f2975b) in float64.
RECORDED = json.loads((Path(__file__).parents[3] / "data" / "gut_trajectories.json").read_text())


def all_trajectories(devices):
    def one(case):
        module = Quadratic(RECORDED["x0"], case["lr"], momentum=case["momentum"], nesterov=case["nesterov"])
        return trajectory(RECORDED["h"], RECORDED["c"], module, algorithm=GUT(case["scaling"]), devices=devices)

    return [one(case) for case in RECORDED["cases"]]


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2, 5])
def test_the_authors_trajectories_are_matched(processes):
    assert len(RECORDED["cases"]) == 6
    for found in [all_trajectories(1)] if processes == 1 else run_ranks(all_trajectories, processes, processes):
        np.testing.assert_allclose(found, [case["x"] for case in RECORDED["cases"]], atol=1e-10, rtol=0)


@pytest.mark.parametrize(
    ("graph", "nodes", "plain", "with_momentum"),
    [("ring", 16, 1, 0.1), ("torus", 16, 0.33, 0.1), ("dyck", 32, 0.5, 0.1), ("directed-ring", 16, 0.34, 0)],
)
def test_the_largest_stable_scaling(graph, nodes, plain, with_momentum):
    eigenvalues = build_topology(graph, nodes).eigenvalues
    found = [gut_stability.largest_stable_scaling(eigenvalues, momentum, False) for momentum in (0, 0.9)]
    assert found == pytest.approx([plain, with_momentum], abs=0.006)


@pytest.mark.parametrize(("momentum", "nesterov"), [(0, False), (0.5, False), (0.9, False), (0.5, True), (0.9, True)])
@pytest.mark.parametrize("graph", ["ring", "torus", "directed-ring", "full"])
def test_the_stability_check_agrees_with_running_the_recurrence(graph, momentum, nesterov):
    topology = build_topology(graph, 12)
    w, b = topology.matrix(0).toarray(), 1 + momentum + nesterov * momentum**2
    limit = gut_stability.largest_stable_scaling(topology.eigenvalues, momentum, nesterov)
    for scaling, stable in ((0.8 * limit, limit > 0), (1.2 * limit + 0.01, False)):
        x, before, delta_before, m = np.random.default_rng(0).normal(size=(4, 12))
        for _ in range(3000):
            delta = x - w @ x
            y = delta - scaling * (w @ (x - before) + b * (w @ before - before) + delta_before)
            m = momentum * m + y
            x, before, delta_before = x - (y + momentum * m if nesterov else m), x, delta
            if np.abs(x).max() > 1e6:
                break
        assert (np.abs(x).max() < 1e6) == stable


def fit(rule, graph="torus", **options):
    h, c, x0 = problem(16)
    module = Quadratic(x0, [0.1], momentum=options.pop("momentum", 0))
    return fit_quadratic(h, c, module, algorithm=rule, graph=graph, **options)


def test_a_default_scaling_is_lowered_and_says_so():
    with pytest.warns(UserWarning, match="μ is lowered to 0.29"):
        assert fit("gut").algorithm.scaling == 0.29


def test_an_unstable_scaling_is_refused_with_fixes_that_work():
    with pytest.raises(UsageError, match=r"scaling 0.33 or less, or averaging_rate \(γ\) 0.8\."):
        fit(GUT(scaling=0.9))
    assert fit(GUT(scaling=0.33)).algorithm.scaling == 0.33
    assert fit(GUT(scaling=0.9), averaging_rate=0.8).algorithm.scaling == 0.9
    with pytest.raises(UsageError, match=r"Use averaging_rate \(γ\)"):
        fit("qg-gutm", "directed-ring", momentum=0.9)


def test_qg_gutm_without_momentum_says_so():
    with pytest.warns(UserWarning, match="no momentum"):
        fit("qg-gutm", "ring")
