"""BatchNorm with the statistics of the pooled data, and with no change to the layers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from litflock.strategies.gossip.algorithms.auto.means import Means, Statistic
from litflock.strategies.gossip.algorithms.base import Step
from litflock.strategies.gossip.algorithms.local import NormLayer
from litflock.strategies.gossip.algorithms.precision import widened

#: The nodes' data count as alike if under this share of a channel's variance lies between nodes, on average.
_ALIKE = 0.02


class _Channels(NamedTuple):
    """The channels that are renormalized."""

    #: Their places among all channels, and the columns of their weights and biases.
    places: Tensor
    weights: Tensor
    biases: Tensor
    eps: Tensor


class PooledBatchNorm:
    """The layers' buffers hold the pooled statistics μ and σ, and the rule's state holds each node's own, μᵢ and σᵢ.

    At first a node normalizes by its batch, with a weight and bias that undo its skew, as in batch renormalization
    (Ioffe, 2017):

        γ' = γ σᵢ/σ,    β' = β + γ (μᵢ − μ)/σ

    That is stable, but the gradient misses what tells one node's data from another's. So from step `fix_at` on, nodes
    with unlike data normalize by fixed pooled statistics, as in FixBN (Zhong et al., 2023).

    Args:
        renormalizes: Whether the gradient can be taken at a moved point, which manual optimization rules out.
    """

    def __init__(self, layers: Sequence[NormLayer], means: Means, fix_at: int | None, renormalizes: bool) -> None:
        self._names = [layer.mean for layer in layers] + [layer.variance for layer in layers]
        self._means = means
        self._fix_at = fix_at
        rows = []
        for layer, first in zip(layers, accumulate((each.channels for each in layers), initial=0), strict=False):
            if layer.affine and renormalizes:
                weight, bias = layer.affine
                rows += [(first + each, weight + each, bias + each, layer.eps) for each in range(layer.channels)]
        *indices, eps = torch.tensor(rows, dtype=torch.float64).reshape(-1, 4).T
        self._channels = _Channels._make([*(each.long() for each in indices), eps])

    def start(self, step: Step) -> None:
        step.state["own_statistics"] = self._read(step)

    @contextmanager
    def training_pass(self, step: Step) -> Iterator[bool]:
        """The layers update each node's own statistics, as they would alone."""
        if self._is_fixed(step):
            yield True
            return
        pooled = self._read(step)
        self._write(step, step.state["own_statistics"])
        try:
            yield False
            step.state["own_statistics"] = self._read(step)
        finally:
            self._write(step, pooled)

    def gradient_point(self, step: Step) -> Tensor | None:
        if "renormalization" not in step.state:
            return None
        scale, shift = step.state["renormalization"].unbind(1)
        _, weights, biases, _ = self._on(step)
        point = step.x.clone()
        point[:, biases] += point[:, weights] * shift
        point[:, weights] *= scale
        return point

    def pull_back(self, step: Step) -> None:
        """Turn the gradient for γ' and β' into that for γ and β."""
        if "renormalization" in step.state:
            scale, shift = step.state["renormalization"].unbind(1)
            _, weights, biases, _ = self._on(step)
            step.grad[:, weights] = step.grad[:, weights] * scale + step.grad[:, biases] * shift

    def statistics(self, step: Step, weight: Tensor | float) -> list[Statistic]:
        if self._is_fixed(step):
            return []
        return [Statistic("moments", _moments(step.state["own_statistics"]) * weight, weight)]

    def after_step(self, step: Step, weight: Tensor | float) -> None:
        if self._is_fixed(step):
            return
        (statistic,) = self.statistics(step, weight)
        if step.index + 1 == self._fix_at and self._fix(step, statistic):
            return
        own = step.state["own_statistics"]
        if self._means.is_reliable:
            pooled = _mean_and_variance(self._means.mean(step, statistic))
        else:
            pooled = _mean_and_variance(self._means.filled_mean(step, statistic, _moments(self._read(step))))
        # Rounding and old news must not take the variance below this node's share of it.
        pooled.chunk(2, dim=1)[1].clamp_(min=own.chunk(2, dim=1)[1] * weight / self._means.nodes)
        # A layer that the user has frozen keeps its statistics to the bit.
        pooled = torch.where(torch.isclose(pooled, own, rtol=1e-4, atol=0), own, pooled)
        self._write(step, pooled)
        channels, _, _, eps = self._on(step)
        if len(channels):
            own_mean, own_variance, mean, variance = (
                half[:, channels] for each in (own, pooled) for half in each.chunk(2, dim=1)
            )
            inverse = (variance + eps).rsqrt()
            factors = (own_variance + eps).sqrt() * inverse, (own_mean - mean) * inverse
            step.state["renormalization"] = torch.stack(factors, dim=1).to(step.x.dtype)

    def _fix(self, step: Step, statistic: Statistic) -> bool:
        """The run's one collective, after which all nodes hold the same statistics."""
        own = step.state["own_statistics"]
        within = own.chunk(2, dim=1)[1] * statistic.weight
        exact = step.links.average(torch.cat([statistic.own, within], dim=1))[None]
        moments, within = exact.split([own.shape[1], within.shape[1]], dim=1)
        pooled = _mean_and_variance(moments)
        variance = pooled.chunk(2, dim=1)[1].clamp_(min=within)
        if ((variance - within) / variance).nan_to_num().mean() < _ALIKE:
            return False
        self._write(step, torch.where(torch.isclose(pooled, own, rtol=1e-6, atol=0), own, pooled))
        self._means.forget(step, statistic.name)
        del step.state["own_statistics"]
        step.state.pop("renormalization", None)
        return True

    def _is_fixed(self, step: Step) -> bool:
        return "own_statistics" not in step.state

    def _read(self, step: Step) -> Tensor:
        return widened(torch.cat([step.buffers[name] for name in self._names], dim=1))

    def _write(self, step: Step, statistics: Tensor) -> None:
        buffers = [step.buffers[name] for name in self._names]
        for buffer, part in zip(buffers, statistics.split([each.shape[1] for each in buffers], dim=1), strict=True):
            buffer.copy_(part)

    def _on(self, step: Step) -> _Channels:
        channels = self._channels._replace(eps=self._channels.eps.to(step.state["own_statistics"].dtype))
        self._channels = _Channels._make(each.to(step.x.device) for each in channels)
        return self._channels


def _moments(statistics: Tensor) -> Tensor:
    mean, variance = statistics.chunk(2, dim=1)
    return torch.cat([mean, variance + mean.square()], dim=1)


def _mean_and_variance(moments: Tensor) -> Tensor:
    mean, square = moments.chunk(2, dim=1)
    return torch.cat([mean, square - mean.square()], dim=1)
