"""From links to mixing matrices."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, diags_array


def metropolis_hastings(edges: ArrayLike, nodes: int) -> csr_array:
    """Undirected edges [E, 2], each weighted `1 / (1 + the larger degree of its ends)`."""
    pairs = np.asarray(edges, dtype=np.int64).reshape(-1, 2)
    sender, receiver = _distinct_links(np.concatenate([pairs, pairs[:, ::-1]]), nodes)
    degree = np.bincount(sender, minlength=nodes)
    return with_self_weights(1 / (1 + np.maximum(degree[sender], degree[receiver])), sender, receiver, nodes)


def equal_shares(arcs: ArrayLike, nodes: int) -> csr_array:
    """Directed (sender, receiver) pairs [E, 2], each weighted `1 / (1 + the sender's out-degree)`."""
    sender, receiver = _distinct_links(np.asarray(arcs, dtype=np.int64).reshape(-1, 2), nodes)
    return with_self_weights(1 / (1 + np.bincount(sender, minlength=nodes)[sender]), sender, receiver, nodes)


def with_self_weights(weights: np.ndarray, sender: np.ndarray, receiver: np.ndarray, nodes: int) -> csr_array:
    """The matrix in which each node keeps what it does not send."""
    links = csr_array((weights, (receiver, sender)), shape=(nodes, nodes), dtype=np.float64)
    return csr_array(links + diags_array(1.0 - links.sum(axis=0)))


def _distinct_links(pairs: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    return np.divmod(np.unique(pairs[:, 0] * nodes + pairs[:, 1]), nodes)
