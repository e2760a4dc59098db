"""The graphs that nodes gossip over."""

from litflock.strategies.gossip.graphs.registry import GRAPHS, GraphEntry, build_topology
from litflock.strategies.gossip.graphs.topology import Topology

__all__ = ["GRAPHS", "GraphEntry", "Topology", "build_topology"]
