"""Which nodes train in a round, where not all of them do."""

from dataclasses import dataclass

import numpy as np

from litflock.strategies.gossip.site.streams import Position, node_seed

_ALL_NODES = -1


@dataclass(frozen=True, kw_only=True)
class Participation:
    """A fresh, uniform sample of `count` nodes for each round. It follows from the seed, so it needs no messages."""

    nodes: int
    count: int
    local_steps: int
    #: For its seed, which a resume may still change.
    position: Position

    @classmethod
    def of(cls, share: float, nodes: int, local_steps: int, position: Position) -> "Participation | None":
        """None where the share comes to all nodes."""
        count = max(1, round(share * nodes))
        return None if count == nodes else cls(nodes=nodes, count=count, local_steps=local_steps, position=position)

    def at(self, step: int) -> list[int]:
        """The nodes that take this optimizer step, in rising order."""
        # RandomState's stream is frozen, so hosts with different NumPy versions draw the same nodes.
        random = np.random.RandomState(
            node_seed(self.position.seed, _ALL_NODES, "participants", step // self.local_steps)
        )
        return sorted(random.choice(self.nodes, self.count, replace=False).tolist())
