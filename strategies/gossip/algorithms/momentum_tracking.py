"""Momentum tracking (Takezawa, Bao, Niwa, Sato and Yamada, TMLR 2023)."""

from typing import Any

import torch
from torch import Tensor

from litflock.common.options import checked_number
from litflock.strategies.gossip.algorithms.base import Step, Suits
from litflock.strategies.gossip.algorithms.gradient_tracking import GradientTracking


class MomentumTracking(GradientTracking):
    """Gradient tracking with the local momentum `m⁺ = βm + g⁺` in the gradient's place, and `m₀ = g₀`.

    >>> rule = MomentumTracking(beta=0.9)
    """

    name = "momentum-tracking"
    suits = Suits(optimizer="SGD without momentum", local_steps=False)

    def __init__(self, beta: float = 0.9) -> None:
        self.beta = checked_number("beta", beta, 0, 1)

    def settings(self) -> dict[str, Any]:
        return {"beta": self.beta}

    def start(self, step: Step) -> None:
        super().start(step)
        step.state["momentum"] = torch.zeros_like(step.x)

    def tracked(self, step: Step) -> Tensor:
        momentum = step.state["momentum"]
        return torch.add(step.grad, momentum, alpha=self.beta, out=momentum)
