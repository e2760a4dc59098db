"""DPA, decentralized primal averaging (Ghaderyan and Werner, 2026)."""

from typing import Any

import torch
from torch import Tensor

from litflock.common.errors import UsageError
from litflock.common.options import checked_integer, checked_number
from litflock.strategies.gossip.algorithms.base import Algorithm, Setup, Step, Suits
from litflock.strategies.gossip.graphs import Topology


class DPA(Algorithm):
    """A fast sequence y takes the steps, and the model x is a slow average of it. With `y₀ = x₀` and `u₀ = 0`:

        g = ∇f(by + (1 − b)x)
        y⁺ = W(y − η(β₁u + g))
        u ← (1 − β₂)u + β₂(y − y⁺)/η
        x ← W((1 − a)x + ay⁺)

    The averaging takes the place of learning-rate cuts: warm η up, then hold it. The defaults are LeNet-5's.

    >>> rule = DPA(beta1=0.9, beta2=0.8, b_decay=0.3)

    Args:
        a_start: a falls geometrically from this to `a_end` over the run.
        b_start: b falls geometrically from this to `b_end`, over the share `b_decay` of the run.
        steps: The length of the run that the schedules assume. By default the Trainer's.
    """

    name = "dpa"
    suits = Suits(optimizer="SGD without momentum", local_steps=False)

    def __init__(
        self,
        beta1: float = 0.95,
        beta2: float = 0.85,
        a_start: float = 0.005,
        a_end: float = 0.0001,
        b_start: float = 0.3,
        b_end: float = 0.1,
        b_decay: float = 0.15,
        steps: int | None = None,
    ) -> None:
        self.beta1, self.beta2 = checked_number("beta1", beta1, 0, 1), _share("beta2", beta2)
        self.a_start, self.a_end = _share("a_start", a_start), _share("a_end", a_end)
        self.b_start, self.b_end = _share("b_start", b_start), _share("b_end", b_end)
        self.b_decay = _share("b_decay", b_decay)
        self.steps = None if steps is None else checked_integer("steps", steps, 1)
        self._horizon = 1

    def setup(self, run: Setup) -> Topology:
        topology = super().setup(run)
        horizon = self.steps or run.total_steps
        if horizon is None:
            raise UsageError(f"The rule {self.name!r} must know the run's length. Set the Trainer's max_steps.")
        self._horizon = max(horizon, 1)
        return topology

    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def start(self, step: Step) -> None:
        step.state.update(fast=step.x.clone(), momentum=torch.zeros_like(step.x))

    def gradient_point(self, step: Step) -> Tensor:
        b = _geometric(self.b_start, self.b_end, step.index / (self.b_decay * self._horizon))
        return torch.lerp(step.x, step.state["fast"], b)

    def update(self, step: Step) -> None:
        step.x.copy_(step.links.mix(self._advance(step)))

    def _advance(self, step: Step) -> Tensor:
        """Step y and u, and return `(1 − a)x + ay⁺`. The optimizer steps `step.x`, so y borrows that place."""
        fast, momentum = step.state["fast"], step.state["momentum"]
        model = step.x.clone()
        step.x.copy_(fast)
        step.grad.add_(momentum, alpha=self.beta1)
        step.local_step()
        mixed = step.state["fast"] = step.links.mix(step.x)
        momentum.lerp_(fast.sub_(mixed).mul_(step.inverse_lr()), self.beta2)
        return model.lerp_(mixed, self._a(step))

    def _a(self, step: Step) -> float:
        return _geometric(self.a_start, self.a_end, step.index / self._horizon)


def _share(name: str, value: float) -> float:
    return checked_number(name, value, 0, 1, ends="(]")


def _geometric(start: float, end: float, progress: float) -> float:
    return start * (end / start) ** min(progress, 1)
