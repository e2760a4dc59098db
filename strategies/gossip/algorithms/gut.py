"""Global Update Tracking (Aketi, Hashemi and Roy, NeurIPS 2023)."""

import warnings
from typing import Any

import torch
from torch import Tensor

from litflock.common.errors import UsageError
from litflock.common.options import checked_number
from litflock.strategies.gossip.algorithms import gut_stability as stability
from litflock.strategies.gossip.algorithms.base import Algorithm, Setup, Step, Suits
from litflock.strategies.gossip.graphs import Topology


class GUT(Algorithm):
    """Hands `torch.optim.SGD` a tracked gradient y. With SGD's momentum β above 0, this is QG-GUTm.

    With `b = 1 + β` (plus `β²` under Nesterov) and η' the previous step's learning rate:

        g = ∇f(Wx)
        δ = g − (W − I)x / η'
        y = δ − μ [(W(x − x_prev) + b (W − I) x_prev) / η' + δ_prev]

    Only `x − x_prev` is sent. Unlike in the authors' code, an averaging rate is applied once, not twice.

    >>> rule = GUT(scaling=0.01)

    Args:
        scaling: μ. By default 0.9 without momentum and 0.01 with it, lowered where the graph would make it diverge.
    """

    name = "gut"
    suits = Suits(time_varying=False, optimizer="SGD", local_steps=False)

    def __init__(self, scaling: float | None = None) -> None:
        self._requested = None if scaling is None else checked_number("scaling (μ)", scaling, 0)
        #: After `setup`, the μ in use.
        self.scaling = self._requested
        self._lookback = 1.0
        self._exchanged: tuple[Tensor, Tensor] | None = None

    def setup(self, run: Setup) -> Topology:
        topology = super().setup(run)
        optimizer = run.optimizer
        kinds = set(zip(optimizer.momentum, optimizer.nesterov, strict=True))
        if len(kinds) > 1 or any(optimizer.dampening):
            raise UsageError(
                f"The rule {self.name!r} needs one momentum for all parameter groups, and no dampening. "
                "Set SGD up so, or use the rule 'dsgd' or 'relay'."
            )
        momentum, nesterov = kinds.pop()
        self._lookback = stability.lookback(momentum, nesterov)
        self.scaling = self._stable_scaling(run, momentum, nesterov)
        return topology

    def settings(self) -> dict[str, Any]:
        return {"scaling": self.scaling}

    def start(self, step: Step) -> None:
        # `pull` is (W − I) x_prev: all that is kept of the neighbours.
        step.state.update(previous=step.x.clone(), pull=torch.zeros_like(step.x), delta=torch.zeros_like(step.x))

    def gradient_point(self, step: Step) -> Tensor:
        # The state is left alone until `update`, so that a checkpoint written in between resumes rightly.
        change = step.x - step.state["previous"]
        mixed_change = step.links.mix(change)
        pull = torch.sub(mixed_change, change, out=change).add_(step.state["pull"])
        self._exchanged = mixed_change, pull
        return step.x + pull

    def update(self, step: Step) -> None:
        assert self._exchanged is not None and self.scaling is not None
        mixed_change, pull = self._exchanged
        self._exchanged = None
        state = step.state
        current = step.inverse_lr().expand(len(step.x), -1)
        inverse_lr = state.get("inverse_lr", current)
        correction = state["delta"].addcmul_(mixed_change.add_(state["pull"], alpha=self._lookback), inverse_lr)
        delta = torch.addcmul(step.grad, pull, inverse_lr, value=-1, out=mixed_change)
        torch.add(delta, correction, alpha=-self.scaling, out=step.grad)
        # A step at learning rate 0 moves nothing, so η' stays that of the last step that did.
        state.update(pull=pull, delta=delta, inverse_lr=torch.where(current > 0, current, inverse_lr))
        state["previous"].copy_(step.x)
        step.local_step()

    def _stable_scaling(self, run: Setup, momentum: float, nesterov: bool) -> float:
        wanted = self._requested if self._requested is not None else 0.01 if momentum else 0.9
        eigenvalues = run.topology.eigenvalues
        if stability.is_stable(eigenvalues, wanted, momentum, nesterov):
            return wanted
        limit = stability.largest_stable_scaling(eigenvalues, momentum, nesterov)
        cause = f"GUT diverges on the graph {run.topology.name!r} with scaling μ = {wanted:g} and momentum {momentum:g}"
        if self._requested is None and limit:
            lowered = stability.rounded_down(0.9 * limit)
            warnings.warn(f"{cause}, so μ is lowered to {lowered:g}.", stacklevel=2)
            return lowered
        rate = stability.stable_averaging_rate(eigenvalues, run.averaging_rate, wanted, momentum, nesterov)
        fixes = [f"scaling {stability.rounded_down(limit):g} or less"] if limit else []
        fixes += [f"averaging_rate (γ) {rate:g}"] if rate else []
        raise UsageError(f"{cause}: it is unstable. Use {', or '.join(fixes) or 'less momentum, or the rule dsgd'}.")


class QGGUTm(GUT):
    """`GUT` for an optimizer that is meant to have momentum.

    >>> rule = QGGUTm(scaling=0.005)
    """

    name = "qg-gutm"

    def setup(self, run: Setup) -> Topology:
        topology = super().setup(run)
        if not any(run.optimizer.momentum):
            warnings.warn("SGD has no momentum, so 'qg-gutm' runs as plain 'gut'. Set momentum=0.9.", stacklevel=2)
        return topology
