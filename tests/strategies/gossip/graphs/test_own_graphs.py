import tracemalloc
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from scipy.sparse import coo_array

from litflock.common.errors import UsageError
from litflock.strategies.gossip.graphs import build_topology

EDGES = [(0, 1), (1, 2), (2, 3)]
CHAIN = np.array([[2, 1, 0, 0], [1, 1, 1, 0], [0, 1, 1, 1], [0, 0, 1, 2]]) / 3


def dense(graph, nodes=4):
    return build_topology(graph, nodes).matrix(0).toarray()


@pytest.mark.parametrize(
    "graph",
    [
        EDGES,
        {(1, 2), (2, 3), (3, 4)},
        np.array([*EDGES, (1, 0), (2, 2)]),
        nx.Graph([(2, 3), (1, 2), (0, 1)]),
        nx.path_graph(["oslo", "bergen", "tromsø", "bodø"]),
        nx.path_graph(4).edges,
        [("oslo", "bergen"), ("bergen", "molde"), ("molde", "alta")],
        CHAIN,
        CHAIN.tolist(),
        torch.tensor(CHAIN, dtype=torch.float32),
        coo_array(CHAIN),
        build_topology("chain", 4),
    ],
    ids=lambda graph: type(graph).__name__,
)
def test_every_form_gives_the_same_matrix(graph):
    np.testing.assert_allclose(dense(graph), CHAIN, atol=1e-7)
    np.testing.assert_allclose([dense(graph).sum(0), dense(graph).sum(1)], 1, atol=1e-12)


@pytest.mark.parametrize(
    "content",
    [
        b"0 1\n1 2\n2 3\n",
        b"# sites\n\n0\t1  # uplink\r\n1,2,\r\n2;3",
        b"0-1\n1-2\n2-3\n",
        'Links 2024-01-05\n1 - 2\n"2–3",\n3 <-> 4'.encode(),
        b"oslo,bergen\nbergen,molde\nmolde,alta\n",
        b"oslo-bergen\nBergen-molde\nmolde - alta\n",
        b"Our links\nsite a,site b\nNew York,Oslo\noslo;Mo i Rana\nMo i Rana <-> St-Malo\n",
        b",target,source,weight\n0,bergen,oslo,1\n1,molde,bergen,1\n2,alta,molde,1\n",
        b"site10 site9 {}\nsite9 site8 {}\nsite10 site11 {}\n",
        b"10.0.0.2 10.0.0.3\n10.0.0.3 10.0.0.10\n10.0.0.1 10.0.0.2\n",
        b"0 1 {}\n1 2 {}\n2 3 {}\n",
        b"1 -- 2\n2 -- 3\n3 -- 4\n",
        b"0.000e+00 1.0\n1.0 2.0\n2.0 3.0\n",
        b'\xef\xbb\xbfsep=;\n"node 1";"node 2"\n"0";"1"\n"1";"2"\n;\n"2";"3"\n',
        b"```csv\nsource,target,remark\n0,1,fibre\n1,2,\n2,3,since 2024\n```\n",
        b"Our links\n\nsource,target\n0,1\n1,2\n2,3\n",
        "source,target\r\n0,1\r\n1,2\r\n2,3\r\n".encode("utf-16"),
        b"Source,Target,Type,Id,Label,Weight\n0,1,Undirected,0,,1.0\n1,2,Undirected,1,,1.0\n2,3,Undirected,2,,1.0\n",
        b",source,target\n0,0,1\n1,1,2\n2,2,3\n",
        b"a,b,route\n0,1,x->y\n1,2,\n2,3,\n",
        b"# Directed graph\n0 1\n1 0\n1 2\n2 1\n2 3\n3 2\n",
        b"2/3 1/3 0 0\n1/3 1/3 1/3 0\n0 1/3 1/3 1/3\n0 0 1/3 2/3\n",
        b",0,1,2,3\n0,2/3,1/3,0,0\n1,1/3,1/3,1/3,0\n2,0,1/3,1/3,1/3\n3,0,0,1/3,2/3\n",
        b"0,1,2,3\n2/3,1/3,0,0\n1/3,1/3,1/3,0\n0,1/3,1/3,1/3\n0,0,1/3,2/3\n",
        b"site;a;b;c;d\na;2/3;1/3;0;0\nb;1/3;1/3;1/3;0\nc;0;1/3;1/3;1/3\nd;0;0;1/3;2/3\n",
        b".6667 .3333 0 0\n.3333 .3333 .3333 0\n0 .3333 .3333 .3333\n0 0 .3333 .6667\n",
    ],
)
def test_files_as_people_save_them(content):
    Path("links.csv").write_bytes(content)
    for graph in ("links.csv", Path("links.csv")):
        np.testing.assert_allclose(dense(graph), CHAIN, atol=1e-4)


def test_a_file_takes_drop_out_and_may_be_npy():
    np.save("w.npy", CHAIN)
    np.testing.assert_allclose(dense("w.npy"), CHAIN)
    assert build_topology("w.npy:drop_links=0.5", 4).period is None


@pytest.mark.parametrize(
    "content",
    [
        "0 -> 1\n1 -> 2\n2 0\n",
        "oslo -> bergen\nbergen->alta\nalta <-> oslo\n",
        "from,to,type\noslo,bergen,Directed\nbergen,alta,Directed\nalta,oslo,Undirected\n",
        "Source,Target,Type,Id,Label,Weight\n0,1,Directed,0,,1\n1,2,Directed,1,,1\n2,0,Undirected,2,,1\n",
        "to;from;directed\n1;0;yes\n2;1;TRUE\n0;2;0\n",
        "u v kind\n0 1 directed\n1 2 directed\n2 0 undirected\n",
    ],
)
def test_directed_links_share_by_out_degree(content):
    Path("arcs.txt").write_text(content)
    expected = [[1 / 3, 0, 1 / 2], [1 / 3, 1 / 2, 0], [1 / 3, 1 / 2, 1 / 2]]
    for graph in ("arcs.txt", nx.DiGraph([(0, 1), (1, 2), (2, 0), (0, 2)])):
        np.testing.assert_allclose(dense(graph, 3), expected)
        assert not build_topology(graph, 3).is_doubly_stochastic


def test_two_rows_of_two_are_edges_if_whole_and_else_weights():
    assert dense([[0, 1], [1, 0]], 2).tolist() == [[0.5, 0.5], [0.5, 0.5]]
    assert dense([[0.75, 0.25], [0.25, 0.75]], 2).tolist() == [[0.75, 0.25], [0.25, 0.75]]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ([(0, 1), (2, 3)], "not connected"),
        ([], "not connected"),
        (np.eye(4), "not connected"),
        (nx.path_graph(4, nx.DiGraph), "not connected"),
        (nx.path_graph(5), "has 5 nodes"),
        (build_topology("ring", 5), "has 5 nodes"),
        ([(0, 1), (1, 7)], "names node 7"),
        ([(0, 1), (1, 2.5), (2, 3)], "names node 2.5"),
        ([(0, 1), (1,)], "Cannot read"),
        ([("a", "b")], "names 2 nodes"),
        (7, "Cannot read"),
        (None, "Cannot read"),
        (CHAIN * 3, "column 0 sums to 3"),
        (np.tile([0.1, 0.2, 0.3, 0.4], (4, 1)), "transpose"),
        (2 * CHAIN - np.eye(4), "negative"),
        (CHAIN * np.nan, "not finite"),
        (np.eye(3), "3 x 3"),
        (np.roll(np.eye(4), 1, 0), "diagonal"),
        ("missing.txt", "Cannot read the edge list"),
        ("missing.npy", "Cannot read the graph"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_graphs_are_refused(graph, message):
    with pytest.raises(UsageError, match=message):
        build_topology(graph, 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no edges"),
        ("0 1\n1\n", "Line 2"),
        ("source,target\n", "has no edges"),
        ("oslo,bergen\nbregen,molde\nmolde,alta\nalta,oslo\n", r"names 5 nodes \(oslo, bergen, bregen"),
        ("oslo,bergen\nbergen\n", "Line 2"),
        ("oslo,bergen,0.5\nbergen,alta,1\n", "Line 1.*cannot carry a weight"),
        ("from,to,cost\noslo,bergen,3\n", "'3' in the column 'cost'"),
        ("0 1\n\n1 2 0.5\n", "Line 3"),
        ("0 1\n1 x\n", "Line 2"),
        ("0 x\n0 1\n1 2\n2 3\n", "Line 1"),
        ("source,target\nabout 0,1\n", "Line 2"),
        ("source,target\n#DIV/0!,1\n", "Line 2"),
        ("source,target,weight\n0,1,0.5\n", "Line 2"),
        ("0 1\n1 2.5\n", "Line 2"),
        ("Source,Target,Type,Id,Label,Weight\n0,1,Directed,0,,5\n", "Line 2.*'5' in the column 'weight'"),
        ("source;target;kind;share\n0;1;fibre;50%\n", "'50%' in the column 'share'"),
        ("source,target,weight\n0,1,high\n", "'high' in the column 'weight'"),
        ("0 1 0.5\n1 2 0.5\n2 3 0.5\n3 0 0.5\n", "Line 1 of the edge list.*cannot carry a weight"),
        ("0 1 {'weight': 3}\n", "cannot carry a weight"),
        ("source,target,type\n0,1,Directed\n1,2,Directed.\n", "Line 3 .* does not give its direction"),
        ("source,target,type\nn/a,1,Directed\n1,2,Directed\n", "Line 2 of the edge list"),
        (";0;1;2;3\n" + "".join(f"{n};0,25;0,25;0,25;0,25\n" for n in range(4)), "mixing matrix .* decimal points"),
        ("source,target,direction\n0,1,up\n", "Write Directed or Undirected"),
        ("# Directed graph\n0 1\n1 2\n2 3\n3 0\n", "calls itself directed"),
        (".5 .5\n.5 .5\n", "matrix is 2 x 2, but the run has 4"),
        ("1/3 1/3 1/3\n" * 3, "matrix is 3 x 3, but the run has 4"),
        (".2 .2 .2 .2 .2\n" * 5, "matrix is 5 x 5, but the run has 4"),
        (".25 .25 .25 .25\n" * 3, "mixing matrix .* has 4 weights, and the matrix has 3 rows"),
        (".25 .25 .25 .25\n" * 3 + ".25 .25 .5\n", "Line 4 of the mixing matrix .* has 3 weights"),
        (".25 .25 .25 .25\n" * 2 + ".25 x .25 .25\n" * 2, "Line 3 of the mixing matrix .* 'x'"),
        ("0,25;0,25;0,25;0,25\n" * 4, "mixing matrix .* decimal points"),
        ("0 1 0 1\n1 0 1 0\n" * 2, "matrix is not stochastic"),
        ("0 1\n1 -2\n", "names node -2"),
        ("0 1\n1 99999999999999999999999\n", "names node"),
        ("0 1\n\0", "not a text file"),
    ],
)
def test_malformed_edge_lists_are_refused(content, message):
    Path("links.txt").write_text(content)
    with pytest.raises(UsageError, match=message):
        build_topology("links.txt", 4)


def test_a_networkx_graph_s_weights_are_not_passed_over_in_silence():
    with pytest.warns(UserWarning, match="edge weights are not used"):
        build_topology(nx.karate_club_graph(), 34)


@pytest.mark.parametrize(
    ("graph", "nodes"),
    [
        ("full", 30_000),
        ("ring", 10**9),
        ("random-regular:degree=1000", 30_000),
        ("base-k:k=29999", 30_000),
        (f"circulant:offsets={list(range(1, 500))}", 100_000),
        (np.broadcast_to(np.float16(1 / 8192), (8192, 8192)), 8192),
    ],
    ids=["full", "ring", "random-regular", "base-k", "circulant", "matrix"],
)
def test_a_graph_past_the_limits_is_refused_before_it_is_built(graph, nodes):
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match="over the limit of"):
            build_topology(graph, nodes)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
