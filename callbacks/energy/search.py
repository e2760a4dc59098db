"""Which power limit to try next, and which to keep. Both are pure functions of the measurements so far.

The search is branch and bound on two facts about a capped processor: as the limit falls, time rises ever faster (it is
convex), and power falls ever more nearly in proportion (it is concave). Lines through the probes so far therefore bound
what an untried limit could achieve, and a limit that cannot beat the best one is never tried. Among the others, the
cube law of frequency scaling (power ~ speed³) picks the likeliest. That guess sets only the order of the probes.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from litflock.callbacks.energy.objectives import Objective
from litflock.common.errors import UsageError

#: A limit must promise this share of the cost to be worth a probe.
LEAST_GAIN = 0.005
#: Times that differ by less than this share count as equal.
RESOLUTION = 0.01
#: A close call is measured at most this often.
MAX_REPEATS = 2
#: After this many probes the cube law has had its chance, and bisection takes over.
GUESSES = 4


@dataclass(frozen=True)
class Measurement:
    """Joules and seconds for the same work at one limit in watts. `error` is the time's relative standard error."""

    power_limit: int
    energy: float
    time: float
    error: float = 0.0

    @property
    def power(self) -> float:
        return self.energy / self.time


Curve = dict[int, Measurement]


def mean_curve(measurements: Sequence[Measurement]) -> Curve:
    """One mean measurement per limit, from the lowest limit up."""
    curve = {}
    for limit in sorted({each.power_limit for each in measurements}):
        repeats = [each for each in measurements if each.power_limit == limit]
        error = math.hypot(*(each.error for each in repeats)) / len(repeats)
        curve[limit] = Measurement(limit, fmean(m.energy for m in repeats), fmean(m.time for m in repeats), error)
    return curve


@dataclass(frozen=True)
class Search:
    """A search among `candidates`.

    `max_power` sums the highest limits of all GPUs that are measured (default: one GPU). The slowdown is relative to
    `reference` (default: the measurement at the highest candidate).
    """

    candidates: Sequence[int]
    objective: Objective
    exhaustive: bool = False
    max_power: float | None = None
    reference: Measurement | None = None

    def next_limit(self, measurements: Sequence[Measurement]) -> int | None:
        """The limit to measure next, or None once `choose` can answer."""
        curve = self._curve(measurements)
        untried = sorted(set(self.candidates) - set(curve), reverse=True)
        if untried and (self._highest not in curve or self.exhaustive or self.objective.selector is not None):
            return untried[0]
        if self.objective.selector is not None:
            return None
        return (
            self._most_promising(curve, untried)
            or self._close_call(curve, measurements)
            or self._widest_gap(curve, untried)
        )

    def choose(self, measurements: Sequence[Measurement]) -> int:
        """The best limit that was measured."""
        curve = self._curve(measurements)
        if self.objective.selector is not None:
            return _ask_selector(self.objective.selector, curve)
        return self._best(curve).power_limit

    @property
    def _highest(self) -> int:
        return max(self.candidates)

    def _curve(self, measurements: Sequence[Measurement]) -> Curve:
        return mean_curve([each for each in measurements if each.power_limit in self.candidates])

    def _cost(self, energy: float, time: float) -> float:
        return self.objective.cost(energy, time, self.max_power or self._highest)

    def _reference(self, curve: Curve) -> Measurement:
        return self.reference or curve[self._highest]

    def _deadline(self, curve: Curve) -> float:
        return self.objective.max_slowdown * self._reference(curve).time

    def _doubt(self, curve: Curve, point: Measurement) -> float:
        """The standard error, in seconds, of this point's distance to the deadline."""
        return point.time * math.hypot(point.error, self._reference(curve).error)

    def _best(self, curve: Curve) -> Measurement:
        deadline = self._deadline(curve)
        allowed = [
            point
            for point in reversed(curve.values())  # so that a tie goes to the higher limit
            if point.power_limit == self._highest or point.time + self._doubt(curve, point) / 2 <= deadline
        ]
        return min(allowed, key=lambda point: self._cost(point.energy, point.time))

    def _most_promising(self, curve: Curve, untried: list[int]) -> int | None:
        best, deadline = self._best(curve), self._deadline(curve)
        to_beat = self._cost(best.energy, best.time) * (1 - LEAST_GAIN)
        ranks = {}
        for limit in untried:
            time, power = _at_best(curve, limit)
            if time <= deadline and self._cost(time * power, time) < to_beat:
                likely = self._likely_time(curve, limit)
                ranks[limit] = (1, likely) if likely > deadline else (0, self._cost(likely * power, likely))
        if not ranks:
            return None
        if len(curve) >= GUESSES and len(ranks) > 2:
            return list(ranks)[len(ranks) // 2]
        return min(ranks, key=lambda limit: (ranks[limit], limit))

    def _likely_time(self, curve: Curve, limit: int) -> float:
        demand = curve[self._highest].power * self._highest / (self.max_power or self._highest)

        def law(watts: int) -> float:
            return max(1.0, demand / watts) ** (1 / 3)

        below, above = _neighbours(curve, limit)
        upper = above[0]
        if below and law(below[0].power_limit) > law(upper.power_limit):
            return _line(law(below[0].power_limit), below[0].time, law(upper.power_limit), upper.time, law(limit))
        return upper.time * law(limit) / law(upper.power_limit)

    def _close_call(self, curve: Curve, measurements: Sequence[Measurement]) -> int | None:
        """Measure again where noise could put the winner on the wrong side of the deadline."""
        best, deadline = self._best(curve), self._deadline(curve)
        for point in curve.values():
            contends = self._cost(point.energy, point.time) <= self._cost(best.energy, best.time)
            if (
                contends
                and point.power_limit != self._highest
                and abs(point.time - deadline) < self._doubt(curve, point)
            ):
                for limit in [point.power_limit] if self.reference else [point.power_limit, self._highest]:
                    if sum(each.power_limit == limit for each in measurements) < MAX_REPEATS:
                        return limit
        return None

    def _widest_gap(self, curve: Curve, untried: list[int]) -> int | None:
        """Where the curve has not the shape that the bounds assume, spread as many probes as bisection would take."""
        budget = 1 + math.ceil(math.log2(len(self.candidates)))
        if not untried or len(curve) >= budget or not _out_of_shape(curve):
            return None
        too_slow = [limit for limit, point in curve.items() if point.time > self._deadline(curve)]
        floor = max((limit for limit in too_slow if limit < self._best(curve).power_limit), default=0)
        open_limits = [limit for limit in reversed(untried) if limit > floor]
        return max(open_limits, key=lambda limit: min(abs(limit - tried) for tried in curve), default=None)


def _neighbours(curve: Curve, limit: int) -> tuple[list[Measurement], list[Measurement]]:
    """The probes below and above `limit`, nearest first."""
    points = list(curve.values())
    return [p for p in reversed(points) if p.power_limit < limit], [p for p in points if p.power_limit > limit]


def _at_best(curve: Curve, limit: int) -> tuple[float, float]:
    """The least time and the least power that `limit` can have, within the probes' errors."""
    below, above = _neighbours(curve, limit)
    upper = above[0]
    time = min(point.time * (1 - point.error) for point in [upper, *below[:1]])
    for near, far in (side[:2] for side in (above, below) if len(side) > 1):
        near_time, far_time = near.time * (1 - near.error), far.time * (1 + far.error)
        time = max(time, _line(near.power_limit, near_time, far.power_limit, far_time, limit))
    if not below:
        return time, upper.power * limit / upper.power_limit
    lower = below[0]
    chord = _line(lower.power_limit, lower.time, upper.power_limit, upper.time, limit)
    return min(time, chord), _line(lower.power_limit, lower.power, upper.power_limit, upper.power, limit)


def _out_of_shape(curve: Curve) -> bool:
    """Whether two times differ by more than their errors, although the limits cannot be the cause."""
    for low, high in itertools.combinations(curve.values(), 2):
        change = low.time / high.time - 1
        throttled = change > 0 and low.power < high.power * (1 - change / 2)
        if abs(change) > RESOLUTION + 2 * math.hypot(low.error, high.error) and not throttled:
            return True
    return False


def _line(x0: float, y0: float, x1: float, y1: float, x: float) -> float:
    return y0 + (y1 - y0) * (x - x0) / (x1 - x0)


def _ask_selector(selector: object, curve: Curve) -> int:
    from zeus.optimizer.power_limit import PowerLimitMeasurement

    points = [
        PowerLimitMeasurement(power_limit=point.power_limit, energy=point.energy, time=point.time)
        for point in reversed(curve.values())
    ]
    limit = selector.select(points)  # type: ignore[attr-defined]
    if limit not in curve:
        raise UsageError(f"{type(selector).__name__}.select gave {limit!r}. It must give one of {list(curve)} (watts).")
    return int(limit)
