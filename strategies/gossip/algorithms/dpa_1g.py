"""DPA with one exchange a step (Ghaderyan and Werner, 2026)."""

from litflock.strategies.gossip.algorithms.base import Step
from litflock.strategies.gossip.algorithms.dpa import DPA

CYCLE = 5


class DPA1G(DPA):
    """`DPA` with x updated unmixed. Every fifth step uses no gradient, and does `x ← W((1 − a)x + ay)` instead.

    Lightning still runs `training_step` on that step's batch, and the gradient is dropped.

    >>> rule = DPA1G()
    """

    name = "dpa-1g"

    def update(self, step: Step) -> None:
        if (step.index + 1) % CYCLE:
            step.x.copy_(self._advance(step))
        else:
            step.x.copy_(step.links.mix(step.x.lerp_(step.state["fast"], self._a(step))))
