"""The step of a known optimizer, for all nodes at once, in a form whose mean over nodes is the pooled step."""

from collections.abc import Sequence
from dataclasses import fields
from functools import cache
from typing import Any

import torch
from torch import Tensor

from litflock.strategies.gossip.algorithms.auto.means import Means, Statistic
from litflock.strategies.gossip.algorithms.auto.second_moment import SecondMoment, is_set
from litflock.strategies.gossip.algorithms.auto.terms import Terms, terms_of
from litflock.strategies.gossip.algorithms.base import Step
from litflock.strategies.gossip.algorithms.precision import widened


class PooledOptimizer:
    """Reads the user's parameter groups at every step, so schedules of any setting hold. See `Terms`."""

    def __init__(self, kind: str, second_moment: SecondMoment | None, means: Means) -> None:
        self._kind = kind
        self._second_moment = second_moment
        self._means = means

    def start(self, step: Step) -> None:
        step.state["momentum"] = torch.zeros_like(widened(step.x))
        if self._second_moment:
            self._second_moment.start(step, like=step.state["momentum"])

    def move(self, step: Step, gradient: Tensor, delay: float | Tensor) -> tuple[Tensor, float]:
        """The step, damped for `delay`, as [k, D] and a factor. The caller may change it, and `gradient` is used up."""
        momentum = step.state["momentum"]
        terms = self._terms(step, delay)

        @cache
        def term(name: str) -> float | Tensor:
            values = [getattr(each, name) for each in terms]
            if not any(isinstance(each, Tensor) for each in values):
                return step.groups.spread(values, like=momentum)
            columns = [_column(each, like=momentum) for each in values]
            return columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)[:, step.groups.group_of_column()]

        if is_set(term("sign") - 1):
            gradient.mul_(term("sign"))
        if is_set(term("l2")):
            add_product(gradient, step.x, term("l2") * self._is_in_use(step, like=momentum))
        divisor = self._second_moment.divisor(step, gradient, momentum, term) if self._second_moment else None
        direction = momentum.lerp_(gradient, term("take"))
        if is_set(term("lead")):
            direction = gradient.lerp_(momentum, 1 - term("lead"))
        if divisor is not None:
            direction = torch.div(direction, divisor, out=divisor)
        elif direction is momentum:
            direction = gradient.copy_(momentum)
        rate, shrink = term("rate"), term("shrink")
        if isinstance(rate, Tensor) or not rate:
            direction, rate = direction.mul_(rate), 1.0
        if is_set(shrink):
            add_product(direction, step.x, shrink / rate * self._is_in_use(step, like=momentum))
        return direction, -rate

    def use(self, step: Step) -> Statistic:
        """Which parameters got a gradient. As in `torch.optim`, the others are not decayed."""
        return Statistic("use", step.groups.gradient_flags(step.state["momentum"]), wire=torch.bfloat16)

    def _terms(self, step: Step, delay: float | Tensor) -> list[Terms]:
        """One for each parameter group. A term that differs between the nodes is a tensor [k, 1]."""
        is_shared = self._second_moment is not None and self._second_moment.is_shared
        by_node = [
            [terms_of(self._kind, group, step.index + 1, delay, is_shared) for group in settings]
            for settings in step.settings_by_node() or [step.groups.settings]
        ]
        if len(by_node) == 1:
            return by_node[0]
        return [_joined(terms, like=step.state["momentum"]) for terms in zip(*by_node, strict=True)]

    def _is_in_use(self, step: Step, like: Tensor) -> float | Tensor:
        if step.groups.all_have_gradients:
            return 1.0
        use = self.use(step)
        by_any = (self._means.mean(step, use) > 0.5 / self._means.nodes) | (use.own > 0)
        return by_any.to(like.dtype)[:, step.groups.parameter_of_column()]


def _joined(by_node: Sequence[Terms], like: Tensor) -> Terms:
    joined: dict[str, Any] = {}
    for name in (field.name for field in fields(Terms)):
        values = [getattr(each, name) for each in by_node]
        if not isinstance(values[0], Tensor) and len(set(values)) == 1:
            joined[name] = values[0]
        else:
            joined[name] = torch.stack([_column(each, like)[row] for row, each in enumerate(values)])
    return Terms(**joined)


def _column(value: float | Tensor, like: Tensor) -> Tensor:
    return value if isinstance(value, Tensor) else like.new_full((len(like), 1), value)


def add_product(target: Tensor, values: Tensor, factor: float | Tensor) -> None:
    target.addcmul_(values, factor) if isinstance(factor, Tensor) else target.add_(values, alpha=factor)
