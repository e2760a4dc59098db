"""Which process holds which nodes."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import depth_first_order, reverse_cuthill_mckee

from litflock.strategies.gossip.graphs.topology import Topology

_ROUNDS_CONSIDERED = 8


def place_nodes(topology: Topology, processes: int) -> NDArray[np.int64]:
    """Each node's rank. Counts differ by one at most, and few links leave a process."""
    nodes = topology.nodes
    blocks = np.arange(nodes) * processes // nodes
    if processes in (1, nodes):
        return blocks
    rounds = min(topology.period or _ROUNDS_CONSIDERED, _ROUNDS_CONSIDERED)
    links = sum((topology.matrix(index) for index in range(1, rounds)), topology.matrix(0))
    links = (links + links.T).tocsr()
    walk = depth_first_order(links, 0, return_predecessors=False)
    orders = [np.arange(nodes), reverse_cuthill_mckee(links, symmetric_mode=True)]
    if len(walk) == nodes:
        orders.append(walk)
    receivers, senders = links.nonzero()
    candidates = [blocks[np.argsort(order)] for order in orders]
    return min(candidates, key=lambda ranks: np.count_nonzero(ranks[receivers] != ranks[senders]))
