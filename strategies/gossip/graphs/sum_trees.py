"""The links along which a sum reaches every node: to a central one, and back out."""

import itertools

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, shortest_path

from litflock.strategies.gossip.graphs.spanning import long_path
from litflock.strategies.gossip.graphs.topology import Topology, without_drop_out


def all_links(graph: Topology) -> csr_array:
    """Those of any round. A graph that never repeats gives those of as many rounds as it takes to join all nodes."""
    graph = without_drop_out(graph)
    links = graph.matrix(0)
    for index in itertools.count(1):
        if index >= (graph.period or 0) and connected_components(links, connection="strong")[0] == 1:
            break
        links = links + graph.matrix(index)
    return links.tocsr()


class SumTrees:
    """On an undirected graph the two trees are one.

    Args:
        links: A row for each receiver and a column for each sender. Every node must be able to reach every other.
    """

    def __init__(self, links: csr_array) -> None:
        path = long_path((links + links.T).tocsr())
        self.root = path[len(path) // 2]
        #: For each node, where it sends its part, and from where it gets the sum. Both are negative for the root.
        levels_up, self.up = shortest_path(links, unweighted=True, return_predecessors=True, indices=self.root)
        levels_down, self.down = shortest_path(links.T, unweighted=True, return_predecessors=True, indices=self.root)
        self.hops = int(levels_up.max() + levels_down.max())
        #: For each node, the copies of the sum's size that it sends.
        self.copies_sent = (self.up >= 0) + _children(self.down)
        #: Over all hops, the sum of the most copies that one node sends or receives in a hop.
        self.busiest_copies = _busiest(levels_up, self.up) + _busiest(levels_down, self.down)


def _children(parents: NDArray[np.int32]) -> NDArray[np.int64]:
    return np.bincount(parents[parents >= 0], minlength=len(parents))


def _busiest(levels: NDArray[np.float64], parents: NDArray[np.int32]) -> int:
    most = np.zeros(int(levels.max()) + 1, dtype=np.int64)
    np.maximum.at(most, levels.astype(np.int64), _children(parents))
    return int(most.sum())
