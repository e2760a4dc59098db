"""Warns of a rule that is known to do badly: with an adaptive optimizer or BatchNorm, on data that proves skewed."""

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from litflock.strategies.gossip.algorithms import Algorithm, Setup
from litflock.strategies.gossip.algorithms.auto.terms import ADAPTIVE
from litflock.strategies.gossip.algorithms.sketch import sketch
from litflock.strategies.gossip.net.channel import Channel

_STEPS, _WIDTH = 8, 256
#: The correlation that two steps must show. More steps need less, as chance evens out.
_SKEWED = 0.6


class SkewWarning:
    """Data is skewed if a node's gradient leaves the nodes' mean in the same direction, batch after batch.

    Judging by the gradients needs no labels, so it works for any data and any way of splitting it.
    """

    def __init__(self, algorithm: Algorithm, run: Setup, channel: Channel) -> None:
        name, self._rule, self._channel = run.optimizer.name, algorithm.name, channel
        is_adaptive = name in (*ADAPTIVE, "Adadelta", "Adafactor") or "Adam" in name
        causes = {
            f"each node's {name} divides by the size of its own gradient": is_adaptive,
            "BatchNorm normalizes by each node's own data": run.batch_norms,
        }
        sees_all = not (algorithm.suits.participation or run.has_faults)
        applies = algorithm.warns_of_skew and sees_all and run.topology.nodes > 1
        self._causes = [cause for cause, holds in causes.items() if holds and applies]
        self._sketches: list[Tensor] = []

    def observe(self, step: int, gradients: Tensor) -> None:
        """Every process must call it at each step."""
        if self._causes and step < _STEPS:
            self._sketches.append(sketch(gradients, _WIDTH))
        elif step == _STEPS**2:
            self.judge()

    def judge(self) -> None:
        """Warn, if the steps seen so far call for it. Every process must call it."""
        if len(self._sketches) < 2 or not self._causes:
            return
        causes, self._causes = self._causes, []
        by_node = torch.tensor(
            self._channel.by_node("logs", torch.stack(self._sketches, dim=1).tolist()), dtype=torch.float64
        )
        deviations = by_node - by_node.mean(0)
        deviations /= torch.linalg.vector_norm(deviations, dim=(0, 2), keepdim=True)
        correlations = (deviations[:, 1:] * deviations[:, :-1]).sum((0, 2))
        if correlations.mean() > _SKEWED / len(correlations) ** 0.5:
            rank_zero_warn(
                f"The nodes' data is skewed, and under the rule {self._rule!r} {' and '.join(causes)}. That can cost "
                "tens of points of accuracy. Use algorithm='auto', which corrects it."
            )
