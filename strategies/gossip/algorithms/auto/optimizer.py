"""The step of a known optimizer, for all nodes at once, in a form whose mean over nodes is the pooled step."""

from functools import cache

import torch
from torch import Tensor

from litflock.strategies.gossip.algorithms.auto.means import Means, Statistic
from litflock.strategies.gossip.algorithms.auto.second_moment import SecondMoment, is_set
from litflock.strategies.gossip.algorithms.auto.terms import terms_of
from litflock.strategies.gossip.algorithms.base import Step
from litflock.strategies.gossip.algorithms.precision import widened


class PooledOptimizer:
    """Reads the user's parameter groups at every step, so schedules of any setting hold. See `Terms`."""

    def __init__(self, kind: str, second_moment: SecondMoment | None, means: Means) -> None:
        self._kind, self._second_moment = kind, second_moment
        self._means = means

    def start(self, step: Step) -> None:
        step.state["momentum"] = torch.zeros_like(widened(step.x))
        if self._second_moment:
            self._second_moment.start(step, like=step.state["momentum"])

    def move(self, step: Step, gradient: Tensor, delay: float | Tensor) -> tuple[Tensor, float]:
        """The step, damped for `delay`, as [k, D] and a factor. The caller may change it, and `gradient` is used up."""
        momentum = step.state["momentum"]
        is_shared = self._second_moment is not None and self._second_moment.is_shared
        terms = [terms_of(self._kind, group, step.index + 1, delay, is_shared) for group in step.groups.settings]

        @cache
        def term(name: str) -> float | Tensor:
            values = [getattr(each, name) for each in terms]
            if not isinstance(values[0], Tensor):
                return step.groups.spread(values, like=momentum)
            return values[0] if len(values) == 1 else torch.cat(values, dim=1)[:, step.groups.group_of_column()]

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

    def _is_in_use(self, step: Step, like: Tensor) -> float | Tensor:
        if step.groups.all_have_gradients:
            return 1.0
        use = self.use(step)
        by_any = (self._means.mean(step, use) > 0.5 / self._means.nodes) | (use.own > 0)
        return by_any.to(like.dtype)[:, step.groups.parameter_of_column()]


def add_product(target: Tensor, values: Tensor, factor: float | Tensor) -> None:
    target.addcmul_(values, factor) if isinstance(factor, Tensor) else target.add_(values, alpha=factor)
