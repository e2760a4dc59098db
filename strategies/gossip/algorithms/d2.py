"""D² (Tang, Lian, Yan, Zhang and Liu, ICML 2018), also known as exact diffusion."""

import torch

from litflock.strategies.gossip.algorithms.base import Algorithm, Setup, Step, Suits
from litflock.strategies.gossip.graphs import Topology


class D2(Algorithm):
    """Adds the pull of the last exchange in advance, which cancels a node's steady drift. With local update u:

        x⁺ = W(x + u + c)
        c ← x⁺ − x − u

    D² diverges where W has an eigenvalue at or below −1/3, as an even ring does. There it uses `(W + I)/2`.

    >>> rule = D2()
    """

    name = "d2"
    needs_gradients = False
    suits = Suits(directed=False, time_varying=False)

    def setup(self, run: Setup) -> Topology:
        topology = super().setup(run)
        too_negative = topology.eigenvalues.real.min(initial=0) <= -1 / 3 + 1e-9
        return topology.with_averaging_rate(0.5) if too_negative else topology

    def start(self, step: Step) -> None:
        step.state["correction"] = torch.zeros_like(step.x)

    def update(self, step: Step) -> None:
        step.local_step()
        correction = step.state["correction"]
        mixed = step.links.mix(correction.add_(step.x))
        torch.sub(mixed, step.x, out=correction)
        step.x.copy_(mixed)
