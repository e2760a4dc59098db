"""Lion (Chen et al., 2023), as an optimizer that neither torch nor `auto` knows."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor], lr: float, betas: tuple[float, float] = (0.9, 0.99)) -> None:
        super().__init__(parameters, {"lr": lr, "betas": betas})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for each in group["params"]:
                    momentum = self.state[each].setdefault("momentum", torch.zeros_like(each))
                    each.sub_(momentum.lerp(each.grad, 1 - group["betas"][0]).sign_(), alpha=group["lr"])
                    momentum.lerp_(each.grad, 1 - group["betas"][1])
        return loss
