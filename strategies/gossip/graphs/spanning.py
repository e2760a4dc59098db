"""A shallow spanning tree, and how far news spreads along it."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order

from litflock.strategies.gossip.graphs.topology import Periodic, Topology
from litflock.strategies.gossip.graphs.weights import metropolis_hastings


class SpanningTree:
    """The breadth-first tree from a central node of a fixed, undirected graph. A ring loses one link."""

    def __init__(self, graph: Topology) -> None:
        links = graph.matrix(0)
        path = long_path(links)
        order, self._parent = breadth_first_order(links, path[len(path) // 2])
        children = order[1:]
        edges = np.stack([children, self._parent[children]], axis=1)
        self.topology = Periodic(f"spanning tree of {graph.name}", [metropolis_hastings(edges, graph.nodes)])
        self.diameter = len(long_path(self.topology.matrix(0))) - 1

        self._subtree = np.ones(graph.nodes, dtype=np.int64)
        for child, parent in edges[::-1]:
            self._subtree[parent] += self._subtree[child]
        # Link e runs up the tree in row 0, and down in row 1.
        self._receiver = edges.T[::-1]
        self._rounds, self._counts = 0, np.zeros(self._receiver.shape)

    def behind(self, sender: np.ndarray, receiver: np.ndarray) -> np.ndarray:
        """For each link, the number of nodes on its sender's side."""
        upward = self._parent[sender] == receiver
        return np.where(upward, self._subtree[sender], len(self._parent) - self._subtree[receiver])

    def reach(self, hops: int) -> np.ndarray:
        """For each node, the number of nodes within `hops` links, itself included. Quickest as `hops` rises."""
        if hops >= self.diameter:
            return np.full(len(self._parent), len(self._parent))
        if hops < self._rounds:
            self._rounds, self._counts = 0, np.zeros_like(self._counts)
        while self._rounds < hops:
            self._counts = self._heard_of()[self._receiver[::-1]] - self._counts[::-1]
            self._rounds += 1
        return self._heard_of()

    def _heard_of(self) -> np.ndarray:
        return 1 + np.bincount(self._receiver.ravel(), self._counts.ravel(), len(self._parent))


def long_path(links: csr_array) -> list[int]:
    """A shortest path between two far-apart nodes. In a tree, the longest there is."""
    start = breadth_first_order(links, 0, return_predecessors=False)[-1]
    order, parent = breadth_first_order(links, start)
    path = [int(order[-1])]
    while path[-1] != start:
        path.append(int(parent[path[-1]]))
    return path
