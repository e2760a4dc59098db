"""A user's own graph: a networkx graph, a mixing matrix or a list of edges."""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any

import networkx as nx
import numpy as np
from scipy.sparse import csr_array, diags_array, issparse

from litflock.common.errors import UsageError
from litflock.strategies.gossip.graphs.limits import check_links
from litflock.strategies.gossip.graphs.weights import equal_shares, metropolis_hastings

#: How far a sum may be from 1: enough for float32, and for 1/3 typed as 0.3333.
ROUNDING = 5e-4


def from_networkx(graph: nx.Graph, nodes: int) -> csr_array:
    """Whole-number labels keep their order, and other labels the graph's. Edge weights are not read."""
    if len(graph) != nodes:
        raise UsageError(f"The networkx graph has {len(graph)} nodes, but the run has {nodes}. Make them equal.")
    if len({weight for _, _, weight in graph.edges(data="weight", default=1)}) > 1:
        warnings.warn(
            "The networkx graph's edge weights are not used for mixing. To choose the weights, pass a mixing matrix.",
            stacklevel=2,
        )
    labels = sorted(graph) if all(isinstance(label, int | np.integer) for label in graph) else list(graph)
    number = {label: index for index, label in enumerate(labels)}
    edges = [(number[first], number[second]) for first, second in graph.edges()]
    return (equal_shares if graph.is_directed() else metropolis_hastings)(edges, nodes)


def from_table(table: Any, nodes: int) -> csr_array:
    """A matrix or a list of edges, told apart by shape. Two rows of two whole numbers are edges."""
    if issparse(table):
        return from_matrix(table, nodes)
    try:
        values = np.asarray(table.detach().cpu() if hasattr(table, "detach") else _listed(table))
    except (ValueError, TypeError):
        values = np.array(None)
    if values.shape == (0,):
        return from_edges(values.reshape(0, 2), nodes)
    if values.dtype.kind == "U" and values.shape[1:] == (2,):
        return from_edges(np.array(numbered_names(values.tolist(), nodes, "The edge list")), nodes)
    if values.ndim != 2 or values.dtype.kind not in "biuf" or values.shape[1] not in (2, len(values)):
        raise UsageError(
            f"Cannot read this {type(table).__name__} as a graph. Give a name, a networkx graph, a file, "
            f"a {nodes} x {nodes} mixing matrix, or pairs of node numbers such as [(0, 1), (1, 2)]."
        )
    if values.shape[1] == 2 and (len(values) != 2 or np.array_equal(values, np.rint(values))):
        return from_edges(values, nodes)
    return from_matrix(values, nodes)


def from_edges(edges: np.ndarray, nodes: int, *, directed: bool = False) -> csr_array:
    """Nodes count from 0, or from 1 where the list names node N and no node 0."""
    if edges.size and edges.min() == 1 and edges.max() == nodes:
        edges = edges - 1
    wrong = edges[~np.isin(edges, np.arange(nodes))]
    if wrong.size:
        raise UsageError(
            f"The edge list names node {wrong[0]:g}, but the run has {nodes} nodes. Number them 0 to {nodes - 1}."
        )
    return (equal_shares if directed else metropolis_hastings)(edges, nodes)


def numbered_names(pairs: Sequence[Sequence[str]], nodes: int, what: str) -> list[list[float]]:
    """Names count in the order in which they first appear, as in networkx, unless they differ only in a number."""
    names = list(dict.fromkeys(folded(name) for pair in pairs for name in pair))
    if len(names) != nodes:
        shown = ", ".join(name[:30] for name in names[:20]) + ", ..." * (len(names) > 20)
        raise UsageError(f"{what} names {len(names)} nodes ({shown}), but the run has {nodes}. Check their spelling.")
    if len({re.sub(r"\d+", "0", name) for name in names}) == 1:
        names.sort(key=lambda name: [float(digits) for digits in re.findall(r"\d+", name)])
    numbers = {name: number for number, name in enumerate(names)}
    return [[numbers[folded(name)] for name in pair] for pair in pairs]


def folded(name: str) -> str:
    """A node's name without regard to capitals and spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def from_matrix(values: Any, nodes: int) -> csr_array:
    if values.shape != (nodes, nodes):
        raise UsageError(
            f"The mixing matrix is {values.shape[0]} x {values.shape[1]}, but the run has {nodes} nodes. "
            "Make them equal."
        )
    check_links((values.nnz if issparse(values) else int(np.count_nonzero(values))) - nodes)
    if not issparse(values):
        # By its non-zero entries, since a dense copy of a large file would fill the memory.
        places = np.nonzero(values)
        values = csr_array((values[places].astype(np.float64), places), shape=values.shape)
    matrix = csr_array(values.astype(np.float64))
    if not (np.isfinite(matrix.data).all() and (matrix.data >= 0).all()):
        raise UsageError("The mixing matrix is not stochastic: a weight is negative or not finite. Use 0 to 1.")
    columns, rows = matrix.sum(axis=0), matrix.sum(axis=1)
    worst = int(np.abs(columns - 1).argmax())
    rows_fit = np.abs(rows - 1).max() <= ROUNDING
    if abs(columns[worst] - 1) > ROUNDING:
        fix = "Its rows do: transpose it for 'push-sum'" if rows_fit else "Rescale it"
        raise UsageError(
            f"The mixing matrix is not stochastic: column {worst} sums to {columns[worst]:.6g}, and every column "
            f"must sum to 1. {fix}, or give the edges alone and have the weights chosen for you."
        )
    return _without_rounding(matrix, balance_rows=rows_fit)


def _without_rounding(matrix: csr_array, *, balance_rows: bool) -> csr_array:
    """Sums that are a little off would shrink or grow every model at every step."""
    for _ in range(10_000):
        matrix = matrix @ diags_array(1 / matrix.sum(axis=0))
        rows = matrix.sum(axis=1)
        if not balance_rows or np.abs(rows - 1).max() < 1e-13:
            return matrix
        matrix = diags_array(1 / rows) @ matrix
    return matrix @ diags_array(1 / matrix.sum(axis=0))


def _listed(table: Any) -> Any:
    return table if isinstance(table, np.ndarray) else list(table)
