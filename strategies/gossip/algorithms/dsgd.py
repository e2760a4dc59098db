"""Decentralized SGD (Lian et al., NeurIPS 2017)."""

from typing import Any

from torch import Tensor

from litflock.common.options import checked_switch
from litflock.strategies.gossip.algorithms.base import Algorithm, Step, Suits
from litflock.strategies.gossip.algorithms.links import UnderWay


class DSGD(Algorithm):
    """`x ← W(x + u)`, where u is any optimizer's local update.

    >>> rule = DSGD(overlap=True)

    Args:
        overlap: Use `x ← Wx + u`, so that the exchange runs during the forward and backward passes.
    """

    name = "dsgd"
    suits = Suits(changing_graph=True, stale_messages=True)

    def __init__(self, overlap: bool = False) -> None:
        self.overlap = self.needs_gradients = checked_switch("overlap", overlap)
        self._models: UnderWay[Tensor] | None = None

    def settings(self) -> dict[str, Any]:
        return {"overlap": self.overlap}

    def gradient_point(self, step: Step) -> None:
        if self.overlap:
            self._models = step.links.send(step.x, in_background=True)

    def update(self, step: Step) -> None:
        if self._models is None:
            step.local_step()
            step.x.copy_(step.links.mix(step.x))
        else:
            pull = self._models.merge().sub_(step.x)
            self._models = None
            step.local_step()
            step.x.add_(pull)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_models": None}
