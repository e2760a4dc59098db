"""SCAFFOLD (Karimireddy, Kale, Mohri, Reddi, Stich and Suresh, ICML 2020), with the paper's option II."""

from typing import Any

import torch
from torch import Tensor

from litflock.common.options import checked_number
from litflock.strategies.gossip.algorithms.base import Setup, Step, Suits
from litflock.strategies.gossip.algorithms.federated.checks import refuse_single_steps
from litflock.strategies.gossip.algorithms.federated.server import ServerRule
from litflock.strategies.gossip.graphs import Topology


class Scaffold(ServerRule):
    """Control variates cancel each client's drift: `c − cᵢ` is added to every local gradient. After a round:

        cᵢ⁺ = cᵢ − c + Δᵢ / Σ lr     the sum is over the round's steps
        c ← c + Σᵢ pᵢ(cᵢ⁺ − cᵢ)      pᵢ is the participant's share of all clients' samples
        φ ← φ − η mean Δᵢ

    The paper has equal clients, so pᵢ = 1/N. With 1/N on unequal ones, the rule would settle where all count equally.

    The first line holds for plain SGD, where it makes cᵢ⁺ the mean of the round's gradients, weighted by their learning
    rates. With momentum or another optimizer, that mean is taken directly.

    >>> rule = Scaffold(server_lr=1.0)

    Args:
        server_lr: η.
        weighted: Weight the clients by their sample counts. Otherwise all count equally.
    """

    name = "scaffold"
    needs_gradients = True
    # The server's control variate is the mean over a fixed set of clients.
    suits = Suits(unbalanced=True, averaging_rate=False, participation=True)

    def __init__(self, server_lr: float = 1.0, *, weighted: bool = True) -> None:
        super().__init__(weighted=weighted)
        self.server_lr = checked_number("server_lr", server_lr, 0, ends="()")

    def setup(self, run: Setup) -> Topology:
        if run.participants is None:
            refuse_single_steps(self.name, run, "its corrections cancel in the mean of a single step", 20)
        self._is_plain_sgd = run.optimizer.is_sgd and not any(run.optimizer.momentum)
        return super().setup(run)

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "server_lr": self.server_lr}

    def start(self, step: Step) -> None:
        super().start(step)
        step.shared["control"] = torch.zeros_like(step.shared["model"])
        step.state["control"] = torch.zeros_like(step.x)

    def start_round(self, step: Step) -> None:
        super().start_round(step)
        step.shared["lr_sum"] = step.shared["model"].new_zeros(1)
        if not self._is_plain_sgd:
            step.state["gradient_sum"] = torch.zeros_like(step.x)

    def local_update(self, step: Step) -> None:
        step.shared["lr_sum"] = step.shared["lr_sum"] + step.lr
        if not self._is_plain_sgd:
            step.state["gradient_sum"].add_(step.grad * step.lr)
        step.grad.sub_(step.state["control"]).add_(step.shared["control"])
        step.local_step()

    def server_step(self, step: Step, change: Tensor) -> None:
        step.shared["model"].sub_(change, alpha=self.server_lr)

    def _mean_change(self, step: Step) -> Tensor:
        changes = self._changes(step)
        control = step.shared["control"]
        lr_sum = step.shared["lr_sum"]
        if self._is_plain_sgd:
            shifts = changes / lr_sum - control
        else:
            shifts = step.state.pop("gradient_sum") / lr_sum - step.state["control"]
        # A round at a learning rate of 0 has shown nothing.
        shifts = torch.where(lr_sum > 0, shifts, 0).to(changes.dtype)
        uploads = step.links.upload(torch.cat([changes, shifts], 1), self._shares)
        # Each client moves by what the server received, so that c stays the mean of the cᵢ with 16-bit messages too.
        step.state["control"].add_(uploads.own[:, len(control) :])
        control.add_(uploads.total[len(control) :])
        return uploads.mean[: len(control)]

    def _reply(self, step: Step) -> Tensor:
        return torch.stack([step.shared["model"], step.shared["control"]])
