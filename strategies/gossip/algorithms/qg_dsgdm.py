"""Quasi-global momentum (Lin, Karimireddy, Stich and Jaggi, ICML 2021)."""

from typing import Any

import torch

from litflock.common.options import checked_number
from litflock.strategies.gossip.algorithms.base import Algorithm, Step, Suits


class QGDSGDm(Algorithm):
    """Momentum built from how the mixed model moved, not from the node's own skewed gradients.

        x⁺ = W(x − η(g + βm))
        m ← βm + (1 − β)(x − x⁺)/η

    >>> rule = QGDSGDm(beta=0.9)
    """

    name = "qg-dsgdm"
    suits = Suits(optimizer="SGD without momentum", local_steps=False)

    def __init__(self, beta: float = 0.9) -> None:
        self.beta = checked_number("beta", beta, 0, 1)

    def settings(self) -> dict[str, Any]:
        return {"beta": self.beta}

    def start(self, step: Step) -> None:
        step.state["momentum"] = torch.zeros_like(step.x)

    def update(self, step: Step) -> None:
        momentum = step.state["momentum"]
        step.grad.add_(momentum, alpha=self.beta)
        before = step.x.clone()
        step.local_step()
        step.x.copy_(step.links.mix(step.x))
        momentum.lerp_(before.sub_(step.x).mul_(step.inverse_lr()), 1 - self.beta)
