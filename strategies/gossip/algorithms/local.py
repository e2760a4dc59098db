"""What a rule may know of the user's optimizer and network."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class LocalOptimizer:
    """What a rule may need to know of the user's optimizer."""

    name: str
    #: Whether it is `torch.optim.SGD`. The next three fields are SGD's.
    is_sgd: bool
    #: One value per parameter group.
    momentum: tuple[float, ...]
    nesterov: tuple[bool, ...]
    dampening: tuple[float, ...]
    #: Whether it is the class of this name in `torch.optim`, with no hooks on its step.
    is_stock: bool = False
    #: Whether the module steps it by itself.
    is_manual: bool = False
    #: Whether the module has hooks that see the gradient, and may change it.
    has_gradient_hooks: bool = False
    has_weight_decay: bool = False
    #: The largest factor by which a group's momentum fades at a step, be it SGD's `momentum` or Adam's β₁.
    momentum_decay: float = 0.0


@dataclass(frozen=True, kw_only=True)
class NormLayer:
    """A BatchNorm layer that keeps running statistics."""

    #: The names of its running mean and variance in `Step.buffers`.
    mean: str
    variance: str
    channels: int
    eps: float
    #: The first columns of its weight and its bias in `Step.x`, where both are trained.
    affine: tuple[int, int] | None


@dataclass(frozen=True, kw_only=True)
class WeightMatrix:
    """A trained parameter of two or more dimensions, with all but the first joined."""

    #: Its first column in `Step.x`.
    start: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Clipping:
    """The limit on the gradient's norm, or on each of its values."""

    limit: float
    by_value: bool = False


@dataclass(frozen=True, kw_only=True)
class ParameterGroups:
    """The optimizer's groups as they stand at this step, laid over the D columns."""

    settings: Sequence[Mapping[str, Any]]
    #: [D] Each column's group, and each column's parameter. Both are made on first use.
    group_of_column: Callable[[], Tensor]
    parameter_of_column: Callable[[], Tensor]
    #: Per node held and parameter, whether it got a gradient. `Step.grad` is 0 where it did not.
    has_grad: Sequence[list[bool]]

    def spread(self, values: Sequence[float], like: Tensor) -> float | Tensor:
        """One value per group as one per column, or as a number where they are all equal."""
        if len(set(values)) == 1:
            return values[0]
        return torch.stack([like.new_full((), value) for value in values])[self.group_of_column()]

    def gradient_flags(self, like: Tensor) -> Tensor:
        """`has_grad` as ones and zeros, [k, P]."""
        if self.all_have_gradients:
            return like.new_ones(len(self.has_grad), len(self.has_grad[0]))
        return torch.tensor(self.has_grad, dtype=like.dtype).to(like.device, non_blocking=True)

    @property
    def all_have_gradients(self) -> bool:
        return all(map(all, self.has_grad))
