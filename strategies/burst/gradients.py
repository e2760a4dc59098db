"""Sum a run's gradients over its ranks, and let every rank see the others, or their norm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from litflock.strategies.burst.exchange import Exchange


class GradientSum:
    """One message for the gradients of `parameters`, which share a dtype, among the first `width` ranks."""

    def __init__(self, parameters: Sequence[nn.Parameter], width: int, exchange: Exchange) -> None:
        self.parameters, self.width, self.exchange = parameters, width, exchange
        sizes = [parameter.numel() for parameter in parameters]
        self._flat = parameters[0].new_empty(sum(sizes) + len(sizes))
        # The tail counts the ranks that have each gradient: the optimizer treats none and zero differently.
        *parts, self._present = self._flat.split([*sizes, len(sizes)])
        self._views = [part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True)]
        self._work: Any = None

    def start(self) -> None:
        self._present.fill_(1)
        for index, (parameter, view) in enumerate(zip(self.parameters, self._views, strict=True)):
            if parameter.grad is None:
                view.zero_()
                self._present[index] = 0
            elif parameter.grad is not view:
                view.copy_(parameter.grad.to_dense())
        self._work = self.exchange.start_sum(self._flat, self.width)

    def finish(self) -> None:
        self._work.wait()
        for index, (parameter, view) in enumerate(zip(self.parameters, self._views, strict=True)):
            if parameter.grad is not None:
                parameter.grad = view.to_sparse(1) if parameter.grad.is_sparse else view
            elif self._present[index]:
                parameter.grad = view


def gradient_sums(parameters: Sequence[nn.Parameter], width: int, exchange: Exchange) -> list[GradientSum]:
    if width == 1 or exchange.rank >= width:
        return []
    by_dtype: dict[torch.dtype, list[nn.Parameter]] = {}
    for parameter in parameters:
        if parameter.requires_grad:
            by_dtype.setdefault(parameter.dtype, []).append(parameter)
    return [GradientSum(members, width, exchange) for members in by_dtype.values()]


def copy_gradients_from_first(
    runs: Sequence[tuple[Sequence[nn.Parameter], int]], exchange: Exchange, device: torch.device
) -> None:
    """Give every rank rank 0's gradients of each run of (parameters, width) that some rank is outside of."""
    parameters = [parameter for members, width in runs if width < exchange.world_size for parameter in members]
    if not parameters:
        return
    own = [[each.grad is not None, each.grad is not None and each.grad.is_sparse] for each in parameters]
    kinds = exchange.gather(torch.tensor(own, dtype=torch.int64, device=device), exchange.world_size, "gradients")[0]
    with exchange.events.communicating():
        for parameter, (present, sparse) in zip(parameters, kinds.tolist(), strict=True):
            if present:
                dense = torch.empty_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                exchange.copy_from_first([dense])
                parameter.grad = dense.to_sparse(1) if sparse else dense


def add_norm_placeholders(
    runs: Sequence[tuple[Sequence[nn.Parameter], int]], exchange: Exchange, device: torch.device
) -> None:
    """For each run of (parameters, width) that this rank is outside of, set one gradient with the run's norm.

    Clipping by norm and the loss scaler's overflow check then agree on all ranks with no change to either. The weight
    that the placeholder moves is stale here anyway. Rank 0 is in every run, so it knows every norm.
    """
    narrow = [(parameters, width) for parameters, width in runs if parameters and width < exchange.world_size]
    if not narrow:
        return
    norms = torch.zeros(len(narrow), dtype=torch.float64, device=device)
    if exchange.rank == 0:
        for index, (parameters, _) in enumerate(narrow):
            norms[index] = _norm([parameter.grad for parameter in parameters if parameter.grad is not None])
    norms = exchange.gather(norms, exchange.world_size, "gradient norm")[0]
    for norm, (parameters, width) in zip(norms, narrow, strict=True):
        if exchange.rank >= width:
            smallest = min(parameters, key=Tensor.numel)
            smallest.grad = torch.zeros_like(smallest)
            smallest.grad[(0,) * smallest.dim()] = norm


def _norm(gradients: list[Tensor]) -> Tensor:
    return torch.nn.utils.get_total_norm([gradient.to_dense() for gradient in gradients])
