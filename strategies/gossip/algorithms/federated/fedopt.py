"""FedOpt (Reddi, Charles, Zaheer, Garrett, Rush, Konečný, Kumar and McMahan, ICLR 2021)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from litflock.common.options import checked_number
from litflock.common.registry import Registry
from litflock.strategies.gossip.algorithms.base import Step
from litflock.strategies.gossip.algorithms.federated.server import ServerRule

#: Each with its usual learning rate.
SERVER_OPTIMIZERS = Registry("server optimizer", {"adam": 0.01, "yogi": 0.01, "adagrad": 0.1, "momentum": 1.0})


@dataclass(eq=False)
class FedOpt(ServerRule):
    """The server's optimizer steps φ with `g = mean Δᵢ` as its gradient. As in the paper, no bias is corrected:

        momentum   m ← β₁m + g               φ ← φ − ηm
        others     m ← β₁m + (1 − β₁)g       φ ← φ − ηm / (√v + τ),  where v starts at τ²
        adam       v ← β₂v + (1 − β₂)g²
        yogi       v ← v − (1 − β₂)g² sign(v − g²)
        adagrad    v ← v + g²

    >>> rule = FedOpt("yogi", server_lr=0.03)

    Args:
        optimizer: "adam", "yogi", "adagrad" or "momentum", which is also known as FedAvgM.
        server_lr: η. By default 0.01 for Adam and Yogi, 0.1 for Adagrad and 1 for momentum.
        beta1: β₁. By default 0.9, and 0 for Adagrad. The options not named here are `ServerRule`'s.
    """

    name = "fedopt"

    optimizer: str = "adam"
    server_lr: float | None = None
    beta1: float | None = None
    beta2: float = 0.99
    tau: float = 0.001

    def __post_init__(self) -> None:
        super().__post_init__()
        self.optimizer = SERVER_OPTIMIZERS.canonical(str(self.optimizer))
        lr = SERVER_OPTIMIZERS[self.optimizer] if self.server_lr is None else self.server_lr
        beta1 = 0.9 * (self.optimizer != "adagrad") if self.beta1 is None else self.beta1
        self._lr = checked_number("server_lr", lr, 0, ends="()")
        self._beta1 = checked_number("beta1", beta1, 0, 1)
        self.beta2 = checked_number("beta2", self.beta2, 0, 1)
        self.tau = checked_number("tau", self.tau, 0, ends="()")

    def settings(self) -> dict[str, Any]:
        own = {"optimizer": self.optimizer, "server_lr": self._lr, "beta1": self._beta1}
        return {**super().settings(), **own, "beta2": self.beta2, "tau": self.tau}

    def start(self, step: Step) -> None:
        super().start(step)
        step.shared["momentum"] = torch.zeros_like(step.shared["model"])
        if self.optimizer != "momentum":
            step.shared["second_moment"] = torch.full_like(step.shared["model"], self.tau**2)

    def server_step(self, step: Step, change: Tensor) -> None:
        model, momentum = step.shared["model"], step.shared["momentum"]
        if self.optimizer == "momentum":
            model.sub_(momentum.mul_(self._beta1).add_(change), alpha=self._lr)
            return
        second = step.shared["second_moment"]
        square = change.square()
        if self.optimizer == "adam":
            second.lerp_(square, 1 - self.beta2)
        elif self.optimizer == "yogi":
            second.addcmul_(square, (square - second).sign_(), value=1 - self.beta2)
        else:
            second.add_(square)
        model.addcdiv_(momentum.lerp_(change, 1 - self._beta1), second.sqrt().add_(self.tau), value=-self._lr)
