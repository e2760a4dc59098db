"""What makes one power limit better than another."""

import math
import os
import sys
from dataclasses import dataclass
from typing import Any

from litflock.common.errors import UsageError

OBJECTIVES = ("slowdown", "energy", "time", "cost")
DEFAULT_MAX_SLOWDOWN = 1.1
DEFAULT_ETA_KNOB = 0.5


@dataclass(frozen=True, kw_only=True)
class Objective:
    """The least of Zeus's cost, among the limits that are at most `max_slowdown` times as slow as the highest.

    `eta_knob` is 1 for energy alone and 0 for time alone. A `selector` decides by itself instead.
    """

    eta_knob: float = 1.0
    max_slowdown: float = math.inf
    selector: Any = None

    def cost(self, energy: float, time: float, max_power: float) -> float:
        """Equation 2 of You, Chung and Chowdhury (NSDI 2023). `max_power` sums the highest limits of all GPUs."""
        return self.eta_knob * energy + (1 - self.eta_knob) * max_power * time


def make_objective(
    name: str | None = None, max_slowdown: float | None = None, eta_knob: float | None = None, selector: Any = None
) -> Objective:
    """Check a user's settings. Without a name, `eta_knob` means "cost", and anything else "slowdown"."""
    if selector is not None:
        if (name, max_slowdown, eta_knob) != (None, None, None):
            raise UsageError("optimum_selector replaces objective, max_slowdown and eta_knob. Give it alone.")
        return _from_selector(selector)
    name = name or ("slowdown" if eta_knob is None else "cost")
    if name not in OBJECTIVES:
        raise UsageError(f"Unknown objective {name!r}. Choose from: {', '.join(OBJECTIVES)}.")
    if eta_knob is not None and name != "cost":
        raise UsageError(f"eta_knob belongs to the objective 'cost', not {name!r}. Leave one of them out.")
    if eta_knob is not None and not 0 <= eta_knob <= 1:
        raise UsageError(f"eta_knob is {eta_knob}, but must lie between 0 (time alone) and 1 (energy alone).")
    if max_slowdown is None:
        max_slowdown = _default_slowdown() if name == "slowdown" else math.inf
    if not max_slowdown >= 1:
        raise UsageError(f"max_slowdown is {max_slowdown}, but must be at least 1. For 10% more time, give 1.1.")
    knob = {"time": 0.0, "cost": DEFAULT_ETA_KNOB if eta_knob is None else eta_knob}.get(name, 1.0)
    return Objective(eta_knob=knob, max_slowdown=max_slowdown)


def _default_slowdown() -> float:
    text = os.environ.get("ZEUS_MAX_SLOWDOWN", "").strip()
    try:
        value = float(text) if text else DEFAULT_MAX_SLOWDOWN
    except ValueError:
        value = math.nan
    if not value >= 1:
        raise UsageError(f"ZEUS_MAX_SLOWDOWN is {text!r}, but must be a number of at least 1, such as 1.1.")
    return value


def _from_selector(selector: Any) -> Objective:
    if isinstance(selector, type) or not callable(getattr(selector, "select", None)):
        raise UsageError(f"optimum_selector is {selector!r}, but must be an instance of a Zeus OptimumSelector.")
    # The aims of Zeus's own selectors are known, so they get the short search. Whoever holds one has imported Zeus.
    if zeus := sys.modules.get("zeus.optimizer.power_limit"):
        if type(selector) is zeus.MaxSlowdownConstraint:
            return Objective(max_slowdown=selector.factor)
        if type(selector) is zeus.ZeusCost:
            return Objective(eta_knob=selector.eta_knob)
        if type(selector) in (zeus.Energy, zeus.Time):
            return Objective(eta_knob=float(type(selector) is zeus.Energy))
    return Objective(selector=selector)
