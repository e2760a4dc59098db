"""Gradient tracking (Nedić, Olshevsky and Shi, 2017; Pu and Nedić, 2021)."""

import torch
from torch import Tensor

from litflock.strategies.gossip.algorithms.base import Algorithm, Step, Suits


class GradientTracking(Algorithm):
    """Each node steps along y, its estimate of the mean gradient. Both x and y are sent, in one message.

        x⁺ = Wx − ηy
        y⁺ = Wy + g⁺ − g,    y₀ = g₀

    The optimizer is handed y as the gradient, and takes its step from Wx.

    >>> rule = GradientTracking()
    """

    name = "gradient-tracking"
    suits = Suits(local_steps=False)

    def start(self, step: Step) -> None:
        # Wy − g, so that y⁺ is this plus the next gradient.
        step.state["correction"] = torch.zeros_like(step.x)

    def tracked(self, step: Step) -> Tensor:
        """The local quantity whose mean over nodes y follows."""
        return step.grad

    def update(self, step: Step) -> None:
        local = self.tracked(step)
        correction = step.state["correction"]
        message = torch.cat([step.x, correction.add_(local)], dim=1)
        mixed_x, mixed_y = step.links.mix(message).chunk(2, dim=1)
        torch.sub(mixed_y, local, out=correction)
        step.grad.copy_(message[:, step.x.shape[1] :])
        step.x.copy_(mixed_x)
        step.local_step()
