"""CHOCO-SGD (Koloskova, Stich and Jaggi, ICML 2019)."""

from typing import Any

import torch
from torch import Tensor

from litflock.common.errors import UsageError
from litflock.common.options import checked_number
from litflock.strategies.gossip.algorithms.base import Algorithm, Setup, Step, Suits
from litflock.strategies.gossip.algorithms.compression import CODECS, build_codec
from litflock.strategies.gossip.graphs import Topology


class Choco(Algorithm):
    """Gossip on public copies x̂ of the models, which compressed messages keep up to date. With local update u:

        x ← x + u + γ(s − x̂)
        q = compress(x − x̂)
        x̂ += q,  s += Wq

    The paper starts x̂ and s at 0. Here they start at the model that all nodes begin with.

    >>> rule = Choco(compression="top-k", fraction=0.05)

    Args:
        compression: "quantized" (`bits` bits a value), "sign", "top-k" (a `fraction` of the values) or "sparse"
            (the largest value of each `group`).
        gamma: γ. By default the strategy's averaging rate where that is not 1, and else one that suits the code.
    """

    name = "choco"
    needs_gradients = False
    suits = Suits(time_varying=False)

    def __init__(
        self,
        compression: str | None = None,
        bits: int | None = None,
        fraction: float | None = None,
        group: int | None = None,
        gamma: float | None = None,
    ) -> None:
        codec = build_codec(compression, among=tuple(CODECS), bits=bits, fraction=fraction, group=group)
        self.codec = codec or CODECS["quantized"]()
        self._requested = None if gamma is None else checked_number("gamma", gamma, 0, 1, ends="(]")
        self.gamma = self._requested or self.codec.safe_rate

    def setup(self, run: Setup) -> Topology:
        if run.averaging_rate != 1 and self._requested is not None:
            raise UsageError("The rule 'choco' was given γ twice. Set either its gamma or averaging_rate.")
        # The matrix already holds the averaging rate.
        self.gamma = 1.0 if run.averaging_rate != 1 else self._requested or self.codec.safe_rate
        return super().setup(run)

    def settings(self) -> dict[str, Any]:
        return {**self.codec.settings(), "gamma": self.gamma}

    def start(self, step: Step) -> None:
        # `pull` is s − x̂.
        step.state.update(public=step.x.clone(), pull=torch.zeros_like(step.x))

    def update(self, step: Step) -> None:
        step.local_step()
        public, pull = step.state["public"], step.state["pull"]
        payload = self.codec.encode(step.x.add_(pull, alpha=self.gamma) - public)
        change = self.codec.decode(payload, like=step.x)

        def decode(rows: Tensor) -> Tensor:
            # With no neighbour on another process, there is nothing new to decode.
            return change if rows is payload else self.codec.decode(rows, like=step.x)

        public.add_(change)
        pull.add_(step.links.mix_encoded(payload, decode).sub_(change))
