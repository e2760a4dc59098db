import re
from pathlib import Path

import torch
from rule_fixtures import Quadratic, fit_quadratic, problem, weights_of

from litflock.strategies.gossip.algorithms.table import defaults_table, suitability_table
from litflock.strategies.gossip.graphs import GRAPHS, build_topology

DOCS = Path(__file__).parents[4] / "docs"


def test_the_tables_of_rules_are_the_registry_s():
    page = (DOCS / "algorithms.md").read_text()
    assert defaults_table() in page and suitability_table() in page


def test_the_table_of_graphs_is_true():
    page = (DOCS / "graphs.md").read_text()
    for name, entry in GRAPHS.items():
        topology = build_topology(name, entry.nodes or 16)
        kind = ("undirected" if topology.is_symmetric else "directed") + ", time-varying" * (topology.period > 1)
        found = re.search(rf"^\| `{name}` .*\| {kind} \| ([\d.]+) \|$", page, re.MULTILINE)
        assert found and abs(float(found[1]) - topology.spectral_gap) < 6e-4, name


def test_the_example_rule_trains_fused_and_without_momentum_is_dsgd():
    (example,) = re.findall(r"```python\n(.*?)```", (DOCS / "algorithms.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert names["strategy"].fused and names["strategy"].bytes_sent == [2 * 2 * 61_706 * 4] * 4
    h, c, x0 = problem(5)
    rules = names["HeavyGossip"](beta=0), "dsgd"
    torch.testing.assert_close(*(weights_of(fit_quadratic(h, c, Quadratic(x0, [0.1] * 5), algorithm=r)) for r in rules))
