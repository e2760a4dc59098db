import pickle

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from litflock.common.errors import UsageError
from litflock.strategies.gossip.graphs import GRAPHS, build_topology, spectrum
from litflock.strategies.gossip.graphs.spanning import SpanningTree

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def dense(topology, round_index=0):
    return topology.matrix(round_index).toarray()


def links(topology, round_index=0):
    graph = nx.from_numpy_array(dense(topology, round_index))
    graph.remove_edges_from(list(nx.selfloop_edges(graph)))
    return graph


def fitting(name, nodes):
    return GRAPHS[name].nodes or {"hypercube": 2 ** (nodes % 6), "torus": 2 * max(nodes, 2)}.get(name, nodes)


@pytest.mark.parametrize("name", GRAPHS)
def test_every_graph_is_doubly_stochastic_and_reports_its_gap(name):
    for nodes in {fitting(name, count) for count in (1, 2, 3, 4, 7, 16)}:
        topology = pickle.loads(pickle.dumps(build_topology(name, nodes)))
        product = np.eye(nodes)
        for index in range(topology.period):
            matrix = dense(topology, index)
            assert (topology.matrix(index).data > 1e-9).all()
            np.testing.assert_allclose([matrix.sum(0), matrix.sum(1)], 1, atol=1e-14)
            product = matrix @ product
        second = np.abs(np.linalg.eigvals(product - 1 / nodes)).max()
        assert (1 - topology.spectral_gap) ** topology.period == pytest.approx(second, abs=1e-8)
        assert topology.spectral_gap > 0 and topology.is_doubly_stochastic


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ring", nx.cycle_graph(7)),
        ("torus", nx.grid_2d_graph(3, 4, periodic=True)),
        ("torus:rows=3", nx.grid_2d_graph(3, 8, periodic=True)),
        ("Peterson", nx.petersen_graph()),
        ("full", nx.complete_graph(5)),
        ("chain", nx.path_graph(5)),
        ("star", nx.star_graph(5)),
        ("tree", nx.balanced_tree(2, 3)),
        ("tree:children=3", nx.balanced_tree(3, 2)),
        ("hypercube", nx.hypercube_graph(4)),
        ("circulant", nx.circulant_graph(16, [1, 4])),
        ("circulant:offsets=2,3", nx.circulant_graph(11, [2, 3])),
    ],
)
def test_shapes_and_metropolis_hastings_weights(name, expected):
    topology = build_topology(name, len(expected))
    graph = links(topology)
    assert nx.is_isomorphic(graph, expected)
    for first, second, weight in graph.edges(data="weight"):
        assert weight == pytest.approx(1 / (1 + max(graph.degree[first], graph.degree[second])))


def test_the_two_dyck_graphs_are_cubic_and_differ():
    true, gut = (links(build_topology(name, 32)) for name in ("dyck", "dyck-gut"))
    assert {degree for graph in (true, gut) for _, degree in graph.degree} == {3}
    assert (nx.diameter(true), nx.girth(true), nx.diameter(gut)) == (5, 6, 6)


def test_directed_graphs_send_forward():
    def receivers(name, round_index=0):
        return np.flatnonzero(dense(build_topology(name, 12), round_index)[:, 0]).tolist()

    assert receivers("directed-ring") == [0, 1]
    assert receivers("exponential") == [0, 1, 2, 4, 8]
    assert [receivers("one-peer-exponential", step)[1] for step in range(6)] == [1, 2, 4, 8, 1, 2]


@pytest.mark.parametrize("degree", [2, 3, 4, 17])
def test_random_regular_is_regular_and_seeded(degree):
    first, same, other = (build_topology(f"random-regular:degree={degree},seed={seed}", 20) for seed in (1, 1, 2))
    assert {found for _, found in links(first).degree} == {degree}
    assert first.fingerprint == same.fingerprint != other.fingerprint


@pytest.mark.parametrize("k", [1, 2, 4])
def test_base_k_reaches_exact_consensus_for_every_size(k):
    for nodes in range(2, 65):
        topology, product = build_topology(f"base-k:k={k}", nodes), np.eye(nodes)
        for index in range(topology.period):
            matrix = dense(topology, index)
            assert (matrix >= 0).all() and (matrix == matrix.T).all()
            assert ((matrix - np.diag(matrix.diagonal())) > 0).sum(1).max() <= k
            product = matrix @ product
        np.testing.assert_allclose(product, 1 / nodes, atol=1e-14)
        assert topology.period <= 2 * np.log(nodes) / np.log(k + 1) + 2


@quick
@given(
    name=st.sampled_from(list(GRAPHS)),
    nodes=st.integers(1, 20),
    rates=st.tuples(st.floats(0, 0.9), st.floats(0, 0.9), st.floats(0.01, 1)),
    round_index=st.integers(0, 10**6),
)
def test_mixing_keeps_the_mean_under_drop_out_and_any_averaging_rate(name, nodes, rates, round_index):
    nodes = fitting(name, nodes)
    whole = build_topology(name, nodes)
    topology = whole.with_drop_out(links=rates[0], nodes=rates[1], seed=3).with_averaging_rate(rates[2])
    values, matrix = np.random.default_rng(0).normal(size=(nodes, 3)), dense(topology, round_index)
    np.testing.assert_allclose((matrix @ values).mean(0), values.mean(0), atol=1e-13)
    assert (matrix >= 0).all()
    if whole.is_symmetric:
        assert topology.is_doubly_stochastic
        np.testing.assert_allclose(matrix, matrix.T, atol=1e-15)


def test_drop_out_has_the_rate_asked_for_and_follows_its_seed():
    topology = build_topology("ring:drop_links=0.2,drop_nodes=0.1,seed=5", 50)
    mean = np.mean([dense(topology, index) for index in range(200)], axis=0)
    assert 3 * mean.diagonal(1).mean() == pytest.approx(0.8 * 0.9**2, abs=0.02)
    assert topology.spectral_gap == pytest.approx(0.8 * 0.9**2 * build_topology("ring", 50).spectral_gap)
    same, other = (build_topology("ring", 50).with_drop_out(links=0.2, nodes=0.1, seed=seed) for seed in (5, 6))
    assert (dense(same, 7) == dense(topology, 7)).all() and (dense(other, 7) != dense(topology, 7)).any()
    assert same.fingerprint == topology.fingerprint != other.fingerprint


def test_the_averaging_rate_is_applied_once():
    ring = build_topology("ring", 5)
    np.testing.assert_allclose(dense(ring.with_averaging_rate(0.3)), np.eye(5) + 0.3 * (dense(ring) - np.eye(5)))
    for wrong in (0, 1.5, float("nan"), "fast"):
        with pytest.raises(UsageError, match="averaging_rate"):
            ring.with_averaging_rate(wrong)


@pytest.mark.parametrize("name", ["torus", "star", "base-k", "base-k:k=3,drop_links=0.1"])
def test_large_graphs_get_the_same_gap_without_a_dense_matrix(name, monkeypatch):
    exact = build_topology(name, 100).spectral_gap
    monkeypatch.setattr(spectrum, "MAX_DENSE_NODES", 10)
    assert build_topology(name, 100).spectral_gap == pytest.approx(exact, abs=1e-3)


def test_a_large_ring_is_stored_sparsely():
    ring = build_topology("ring", 10_000)
    assert ring.matrix(0).nnz == 30_000
    assert ring.spectral_gap == pytest.approx(2 / 3 * (1 - np.cos(2 * np.pi / 10_000)), rel=1e-6)


@pytest.mark.parametrize(
    ("name", "nodes", "message"),
    [
        ("rnig", 4, "Did you mean 'ring'"),
        ("petersen", 16, "exactly 10 nodes"),
        ("torus", 13, "do not fill a torus"),
        ("torus:rows=5", 16, "do not fill a torus"),
        ("hypercube", 12, "8 or 16"),
        ("random-regular:degree=3", 7, "degree 3"),
        ("circulant:offsets=2", 8, "not connected"),
        ("ring:degree=3", 8, "no option 'degree'"),
        ("ring:drop_links=1", 8, "drop_links must be"),
        ("base-k:k=0", 8, "k must be"),
        ("ring", 0, "nodes must be"),
    ],
)
def test_mistakes_are_named(name, nodes, message):
    with pytest.raises(UsageError, match=message):
        build_topology(name, nodes)


@pytest.mark.parametrize(
    ("name", "nodes", "diameter"), [("ring", 16, 15), ("full", 6, 2), ("tree", 10, 5), ("ring", 2, 1), ("ring", 1, 0)]
)
def test_spanning_trees(name, nodes, diameter):
    graph = build_topology(name, nodes)
    spanning = SpanningTree(graph)
    tree = links(spanning.topology)
    assert nx.is_tree(tree) and all(links(graph).has_edge(*edge) for edge in tree.edges)
    assert spanning.diameter == nx.diameter(tree) == diameter
    for hops in [*range(diameter + 2), 1]:
        assert spanning.reach(hops).tolist() == [len(nx.ego_graph(tree, node, hops)) for node in range(nodes)]
    for sender, receiver in tree.to_directed().edges:
        side = nx.node_connected_component(nx.restricted_view(tree, [receiver], []), sender)
        assert spanning.behind(np.array(sender), np.array(receiver)) == len(side)
