"""The exact average at each step: the baseline that gossip is compared with."""

from litflock.strategies.gossip.algorithms.base import Algorithm, Step, Suits


class AllReduce(Algorithm):
    """`x ← mean(x + u)` over all nodes, whatever the graph. With SGD this is what DDP computes.

    Bytes are counted as for a ring all-reduce: `2(N−1)/N` models per node.

    >>> rule = AllReduce()
    """

    name = "all-reduce"
    needs_gradients = False
    suits = Suits(unbalanced=True, averaging_rate=False)

    def update(self, step: Step) -> None:
        step.local_step()
        step.x.copy_(step.links.average(step.x))

    def final_round(self, step: Step) -> None:
        # Local steps may follow the last exchange, so one round is needed, and no more.
        if "averaged" not in step.state:
            step.state["averaged"] = step.x.new_ones(len(step.x))
            step.x.copy_(step.links.average(step.x))
