"""The search over several GPU models: one model at a time, while the others hold their limits."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from litflock.callbacks.energy.errors import DeviceError
from litflock.callbacks.energy.objectives import Objective
from litflock.callbacks.energy.search import Measurement, Search, undisturbed_curve
from litflock.common.errors import UsageError
from litflock.common.options import checked_integer

PowerLimits = list[int] | dict[str, list[int]] | None
#: The search's floor, as a share of the highest limit, on a card that gives 0 as its lowest. NVIDIA's go as low.
LOWEST_SHARE = 0.25


@dataclass(frozen=True)
class Probe:
    """One optimizer step of the whole job, in joules and seconds, under a limit for each GPU model."""

    limits: dict[str, int]
    energy: float
    time: float
    error: float = 0.0


@dataclass(frozen=True)
class Tuning:
    """`candidates` and `counts` give each GPU model's limits and how many of it the job has."""

    candidates: Mapping[str, Sequence[int]]
    counts: Mapping[str, int]
    objective: Objective
    exhaustive: bool = False

    def decide(self, probes: Sequence[Probe]) -> tuple[dict[str, int], bool]:
        """The limits to set, and whether they are final. If not, they are the next to measure."""
        highest = {model: max(limits) for model, limits in sorted(self.candidates.items())}
        max_power = sum(self.counts[model] * watts for model, watts in highest.items())
        limits = dict(highest)
        if all(len(each) == 1 for each in self.candidates.values()) and not self.exhaustive:
            return limits, True
        # Slowing a later model gives the earlier ones slack, so they get a second turn.
        for model in [*highest, *list(highest)[:-1]]:
            reference = None
            if {**limits, model: highest[model]} != highest:
                reference = undisturbed_curve(along(probes, highest, model))[highest[model]]
            search = Search(self.candidates[model], self.objective, self.exhaustive, max_power, reference)
            measurements = along(probes, limits, model)
            if (untried := search.next_limit(measurements)) is not None:
                return {**limits, model: untried}, False
            limits[model] = search.choose(measurements)
        return limits, True

    def summary(self, probes: Sequence[Probe]) -> str:
        """The final limits and their effect, in words."""
        limits, _ = self.decide(probes)
        text = "Power limit: " + ", ".join(f"{watts} W on {model}" for model, watts in limits.items())
        highest, model = {name: max(each) for name, each in self.candidates.items()}, min(limits)
        before, after = (undisturbed_curve(along(probes, each, model)).get(each[model]) for each in (highest, limits))
        if before is None or after is None:
            return f"{text}."
        energy, time = after.energy / before.energy - 1, after.time / before.time - 1
        return (
            f"{text}, for {energy:+.1%} energy and {time:+.1%} time against the highest limit (probes: {len(probes)})."
        )


def along(probes: Sequence[Probe], limits: Mapping[str, int], model: str) -> list[Measurement]:
    """The probes in which every model but `model` had these `limits`."""
    return [
        Measurement(probe.limits[model], probe.energy, probe.time, probe.error)
        for probe in probes
        if {**probe.limits, model: limits[model]} == limits
    ]


def check_search_settings(limits: PowerLimits, pl_step: int, warmup_steps: int, profile_steps: int) -> PowerLimits:
    """Refuse settings that no device could take. Returns `limits` in whole watts."""
    checked_integer("pl_step", pl_step, 1)
    checked_integer("warmup_steps", warmup_steps, 0)
    checked_integer("profile_steps", profile_steps, 1)
    if isinstance(limits, Mapping):
        return {model: _whole_watts(each) for model, each in limits.items()}
    return None if limits is None else _whole_watts(limits)


def _whole_watts(limits: Iterable[float]) -> list[int]:
    values = list(limits) if isinstance(limits, Iterable) else []
    if not values or not all(isinstance(watts, Real) and float(watts) > 0 and watts % 1 == 0 for watts in values):
        raise UsageError(f"power_limits is {limits!r}, but must list whole watts, as in [200, 250, 300].")
    return [int(watts) for watts in values]


def candidate_limits(
    ranges: Mapping[str, Sequence[int]], wanted: PowerLimits, step: int, caps: Mapping[str, int]
) -> dict[str, list[int]]:
    """Each model's limits in watts: those `wanted` that fit its (lowest, highest) range, or steps up to its cap."""
    if wanted is None:
        return {model: _in_steps(model, low, high, step, caps[model]) for model, (low, high) in ranges.items()}
    if isinstance(wanted, dict):
        if unknown := sorted(set(wanted) - set(ranges)):
            raise UsageError(f"power_limits names {unknown[0]!r}, but the GPUs here are: {', '.join(ranges)}.")
        return {
            model: candidate_limits({model: ranges[model]}, wanted.get(model), step, caps)[model] for model in ranges
        }
    fitting = {model: sorted({w for w in wanted if low <= w <= high}) for model, (low, high) in ranges.items()}
    allowed = "; ".join(f"{model} takes {low} to {high} W" for model, (low, high) in ranges.items())
    if outside := [watts for watts in wanted if not any(watts in limits for limits in fitting.values())]:
        raise UsageError(f"The power limit {outside[0]} W is outside the device's range: {allowed}.")
    if not all(fitting.values()):
        raise UsageError(f"power_limits needs a limit for every GPU model: {allowed}.")
    return fitting


def _in_steps(model: str, low: int, high: int, step: int, cap: int) -> list[int]:
    if cap < max(low, 1):
        raise DeviceError(f"A {model} is set to {cap} W, below every limit that the search could try.")
    low = low or math.ceil(high * LOWEST_SHARE)
    # Counted from the card's highest, so that cards and profiles under different caps have limits in common.
    return sorted({min(watts, cap) for watts in (*range(high, low, -step), low)})
