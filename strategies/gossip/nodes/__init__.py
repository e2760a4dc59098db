"""Many nodes inside one LightningModule: each node's state, and the switch from one to the next."""

from litflock.strategies.gossip.nodes.nodes import Nodes

__all__ = ["Nodes"]
