"""One second moment for all nodes, which estimates that of their mean gradient."""

from collections.abc import Callable

import torch
from torch import Tensor

from litflock.strategies.gossip.algorithms.auto.means import Means, Statistic
from litflock.strategies.gossip.algorithms.base import Step

#: Gives a field of `Terms` for every column.
Term = Callable[[str], float | Tensor]
#: Steps between two looks at how far the model has moved.
_WINDOW = 8


class SecondMoment:
    """The mean gradient's square is its noise plus the square of its expectation.

    The noise is the nodes' mean of `(g − m)² / N`, which leaves their skew out. The expectation shows in how far the
    model moves, and is added where it exceeds the estimate, which bounds a step as Adam's is bounded.

    Args:
        means: With None, each node keeps the second moment of its own gradient.
    """

    def __init__(self, means: Means | None, nodes: int) -> None:
        self._means = means
        self._nodes = nodes
        self.is_shared = means is not None

    def start(self, step: Step, like: Tensor) -> None:
        step.state["square"] = torch.zeros_like(like)
        if self._means:
            step.state["anchor"] = step.x.clone()
            step.shared["reach"] = like.new_zeros(like.shape[1])

    def divisor(self, step: Step, gradient: Tensor, momentum: Tensor, term: Term) -> Tensor:
        """Take in this step's gradient. `momentum` is that of the steps before."""
        square = step.state["square"]
        share = 1 / self._nodes if self._means else 1
        sample = _less_share(gradient, momentum, term("filled")) if self._means and step.index else gradient.clone()
        take = term("take_square")
        if is_set(fade := term("fade")):
            torch.maximum(square.mul_(fade), sample.square_().mul_(share), out=square)
        elif isinstance(take, Tensor):
            square.lerp_(sample.square_().mul_(share), take)
        else:
            square.mul_(1 - take).addcmul_(sample, sample, value=take * share)
        estimate = self._estimate(step, out=sample)
        if self._means:
            self._add_movement(step, estimate, term)
        if is_set(filled := term("peak_share")):
            estimate = _largest_so_far(step, estimate, filled)
        return _root(estimate, term)

    def statistics(self, step: Step, turn: int) -> list[Statistic]:
        """Half of the columns a turn, at two bytes a value."""
        halves = self._halves(step)
        if self._means and not self._means.is_reliable:
            # A stale message must not be taken for the other half.
            return [] if turn % 2 else halves
        return [halves[turn % len(halves)]]

    def restart(self, step: Step) -> None:
        """Each node's estimate becomes its own term, which keeps the mean while the sums fill again."""
        square = step.state["square"]
        square.copy_(self._estimate(step, out=torch.empty_like(square)))

    def _halves(self, step: Step) -> list[Statistic]:
        halves = enumerate(step.state["square"].chunk(2, dim=1))
        return [Statistic(f"square{index}", half, wire=torch.bfloat16, is_movable=True) for index, half in halves]

    def _estimate(self, step: Step, out: Tensor) -> Tensor:
        if self._means is None:
            return out.copy_(step.state["square"])
        for half, columns in zip(self._halves(step), out.chunk(2, dim=1), strict=True):
            self._means.mean(step, half, out=columns)
        # Rounding can leave a sum over other nodes just below 0.
        return out.abs_()

    def _add_movement(self, step: Step, estimate: Tensor, term: Term) -> None:
        count, reach, anchor = step.index, step.shared["reach"], step.state["anchor"]
        # The first looks come sooner, while the estimate rests on few gradients.
        if count and (count % _WINDOW == 0 or count in (1, 2, 4)):
            window = min(max(count // 2, 1), _WINDOW)
            per_reach = torch.where(reach > 0, 1 / reach, 0)
            expected = (step.x - anchor).to(estimate.dtype).mul_(per_reach).mul_(_root(estimate.clone(), term))
            excess = torch.minimum(expected.square_().sub_(estimate).clamp_(min=0), estimate * self._nodes)
            step.state["square"].add_(excess.mul_(term("take_square") * window))
            anchor.copy_(step.x)
            reach.zero_()
        # Where the nodes' rates differ, the model moves by their mean.
        own = term("reach")
        reach.add_(own.mean(0) if isinstance(own, Tensor) and own.dim() == 2 else own)


def _less_share(gradient: Tensor, momentum: Tensor, filled: float | Tensor) -> Tensor:
    if isinstance(filled, Tensor):
        return torch.addcdiv(gradient, momentum, filled, value=-1)
    return torch.sub(gradient, momentum, alpha=1 / filled)


def _largest_so_far(step: Step, estimate: Tensor, filled: float | Tensor) -> Tensor:
    """AMSGrad takes the maximum before it corrects for the start at 0. Groups without it have a share of 0."""
    peak = estimate * filled
    peak = step.state["peak"] = torch.maximum(step.state.get("peak", peak), peak)
    return torch.where(filled > 0, peak / filled, estimate) if isinstance(filled, Tensor) else peak / filled


def _root(estimate: Tensor, term: Term) -> Tensor:
    if is_set((scale := term("scale")) - 1):
        estimate.mul_(scale)
    if is_set(floor := term("floor")):
        estimate.add_(floor)
    return estimate.sqrt_().add_(term("eps"))


def is_set(value: float | Tensor) -> bool:
    return isinstance(value, Tensor) or value != 0
