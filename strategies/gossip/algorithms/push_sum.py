"""Stochastic gradient push (Assran, Loizou, Ballas and Rabbat, ICML 2019)."""

import torch
from torch import Tensor

from litflock.strategies.gossip.algorithms.base import Algorithm, Step, Suits


class PushSum(Algorithm):
    """For directed graphs, where only the columns of the matrix P sum to 1. The model is x/w.

        x ← P(x + u),    u being the local update at x/w
        w ← Pw,          w₀ = 1

    A message is one model and one number.

    >>> rule = PushSum()
    """

    name = "push-sum"
    suits = Suits(unbalanced=True, local_steps=False)

    def start(self, step: Step) -> None:
        step.state["weight"] = step.x.new_ones(len(step.x), 1)

    def update(self, step: Step) -> None:
        # x + u is (w − 1) times the model before the step, plus the model after it.
        message = self._message(step, step.state["weight"] - 1)
        step.local_step()
        message[:, :-1].add_(step.x)
        self._push(step, message)

    def final_round(self, step: Step) -> None:
        self._push(step, self._message(step, step.state["weight"]))

    def _message(self, step: Step, factor: Tensor) -> Tensor:
        message = step.x.new_empty(len(step.x), step.x.shape[1] + 1)
        torch.mul(step.x, factor, out=message[:, :-1])
        message[:, -1:] = step.state["weight"]
        return message

    def _push(self, step: Step, message: Tensor) -> None:
        mixed = step.links.mix(message)
        step.state["weight"] = mixed[:, -1:].clone()
        torch.div(mixed[:, :-1], step.state["weight"], out=step.x)
