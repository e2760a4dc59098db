"""Clipping by the size of the nodes' mean gradient. A skewed node's own is far larger, and would be clipped wrongly."""

import torch
from torch import Tensor

from litflock.strategies.gossip.algorithms.auto.means import Means, Statistic
from litflock.strategies.gossip.algorithms.base import Step
from litflock.strategies.gossip.algorithms.local import Clipping
from litflock.strategies.gossip.algorithms.sketch import sketch

_NAME = "sample"
#: A sketch has one value for this many parameters, within these bounds.
_SKETCH_SHARE = 64
_SKETCH_WIDTHS = (32, 1024)
#: How far a node's gradient may outgrow its last sample before the node clips it alone.
_GROWTH = 2


class PooledClipping:
    """All nodes sample their gradient at one step, and pass the samples on until each has their mean.

    They then scale their gradients by one common factor, so the mean keeps its direction, and take the next sample.
    Until a spike shows in the factor, its node bounds it alone. For a limit on the norm, a sample is a short sketch.

    Args:
        period: The exchanges that news needs to reach every node.
    """

    def __init__(self, means: Means, period: int) -> None:
        self._means = means
        self._period = period

    def clip(self, step: Step, gradient: Tensor, clipping: Clipping) -> None:
        state = step.state
        limit = clipping.limit
        size = _size(gradient, clipping)
        if _NAME in state and self._age(step) >= self._period:
            state["clip_size"] = self._mean_size(step, clipping)
            state["clip_own_size"] = state["sample_size"]
            self._means.renew(step, _NAME)
            del state[_NAME]
        if _NAME not in state:
            width = min(max(gradient.shape[1] // _SKETCH_SHARE, _SKETCH_WIDTHS[0]), _SKETCH_WIDTHS[1])
            state[_NAME] = gradient.clone() if clipping.by_value else sketch(gradient, width)
            state["sample_size"] = size
            step.shared["sample_age"] = torch.zeros((), dtype=torch.int64)
        # Until the first sample is complete, a node goes by the part of it that it has heard.
        mean_size = state["clip_size"] if "clip_size" in state else self._mean_size(step, clipping)
        common = (limit / (mean_size + 1e-6)).clamp_(max=1)
        # Independent gradients of √N times the limit have a mean at the limit.
        usual = common * state.get("clip_own_size", state["sample_size"])
        bound = usual.mul_(_GROWTH).clamp_(min=limit * self._means.nodes**0.5)
        gradient.mul_(torch.minimum(common, bound.div_(size + 1e-6)))

    def restart(self, step: Step) -> None:
        if _NAME in step.state:
            step.shared["sample_age"] = torch.zeros((), dtype=torch.int64)

    def statistics(self, step: Step) -> list[Statistic]:
        """Call it once for each exchange."""
        if _NAME not in step.state:
            return []
        step.shared["sample_age"] = step.shared["sample_age"] + 1
        return [Statistic(_NAME, step.state[_NAME])]

    def _age(self, step: Step) -> int:
        # On the host, so that reading it never waits for a GPU.
        age = step.shared["sample_age"] = step.shared["sample_age"].cpu()
        return int(age)

    def _mean_size(self, step: Step, clipping: Clipping) -> Tensor:
        return _size(self._means.mean(step, Statistic(_NAME, step.state[_NAME])), clipping)


def _size(rows: Tensor, clipping: Clipping) -> Tensor:
    return rows.abs() if clipping.by_value else torch.linalg.vector_norm(rows, dim=1, keepdim=True)
