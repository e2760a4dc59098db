"""Shares of a batch and power limits for unequal GPUs, chosen together.

A step lasts as long as its slowest GPU, and the others draw their idle power while they wait. For a given step time the
least energy is a knapsack problem over the samples, which dynamic programming solves; every step time that can occur
is tried. GPUs of one model get one limit, as `PowerLimitOptimizer` sets them.
"""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from litflock.callbacks.energy.objectives import Objective
from litflock.common.errors import UsageError
from litflock.common.shares import apportion

Floats = NDArray[np.float64]
#: A larger batch is divided in this many equal parts, and at most this many step times are tried.
MAX_PARTS = 256
MAX_DEADLINES = 400
MAX_GPUS = 64


@dataclass(frozen=True)
class GpuCosts:
    """`points[limit][batch_size]` is a step's (seconds, joules)."""

    model: str
    points: Mapping[int, Mapping[int, tuple[float, float]]]
    idle_watts: float

    @property
    def largest_batch(self) -> int:
        return max(self.points[max(self.points)])

    def at(self, limit: int, batch_sizes: Floats) -> tuple[Floats, Floats]:
        """Seconds and joules, by linear interpolation. Below the smallest batch measured, the first line goes on."""
        sizes, pairs = zip(*sorted(self.points[limit].items()), strict=True)
        found = []
        for values in zip(*pairs, strict=True):
            slope = (values[1] - values[0]) / (sizes[1] - sizes[0]) if len(sizes) > 1 else np.inf
            fixed = min(max(values[0] - slope * sizes[0], 0.0), values[0])
            found.append(np.interp(batch_sizes, [0, *sizes], [fixed, *values]))
        return found[0], found[1]


@dataclass(frozen=True)
class Split:
    """One step: a batch size and a limit for each GPU, and what follows from them."""

    batch_sizes: list[int]
    power_limits: list[int]
    busy_seconds: list[float]
    busy_joules: list[float]
    waiting_joules: list[float]

    @property
    def seconds(self) -> float:
        return max(self.busy_seconds)

    @property
    def joules(self) -> float:
        return sum(self.busy_joules) + sum(self.waiting_joules)


def predict(gpus: Sequence[GpuCosts], batch_sizes: Sequence[int], limits: Sequence[int]) -> Split:
    pairs = [gpu.at(limit, np.array([size], float)) for gpu, size, limit in zip(gpus, batch_sizes, limits, strict=True)]
    seconds, joules = [float(pair[0][0]) for pair in pairs], [float(pair[1][0]) for pair in pairs]
    waiting = [gpu.idle_watts * (max(seconds) - busy) for gpu, busy in zip(gpus, seconds, strict=True)]
    return Split(list(batch_sizes), list(limits), seconds, joules, waiting)


class Splitter:
    """Divides `global_batch` among `gpus`. None gets more than its largest profiled batch: more may not fit."""

    def __init__(self, gpus: Sequence[GpuCosts], global_batch: int) -> None:
        if len(gpus) > MAX_GPUS:
            raise UsageError(f"There are {len(gpus)} profiles, and at most {MAX_GPUS} GPUs can be split among.")
        self.gpus, self.global_batch = gpus, global_batch
        self._parts = min(global_batch, MAX_PARTS)
        self._members: dict[str, list[int]] = {}
        for index, gpu in enumerate(gpus):
            self._members.setdefault(gpu.model, []).append(index)
        self._limits = {
            model: sorted(set.intersection(*(set(gpus[index].points) for index in members)), reverse=True)
            for model, members in self._members.items()
        }
        if bare := [model for model, limits in self._limits.items() if not limits]:
            raise UsageError(f"The profiles of {bare[0]} have no power limit in common. Profile them at the same ones.")
        self.highest = [self._limits[gpu.model][0] for gpu in gpus]
        sizes = np.arange(self._parts + 1) * global_batch / self._parts
        # For each GPU and limit, by the number of parts: the seconds, and the joules beyond what idling would take.
        self._tables: dict[tuple[int, int], tuple[Floats, Floats]] = {}
        for index, gpu in enumerate(gpus):
            for limit in self._limits[gpu.model]:
                seconds, joules = gpu.at(limit, sizes)
                possible = (sizes > 0) & (sizes <= max(gpu.points[limit]))
                self._tables[index, limit] = np.where(possible, seconds, np.inf), joules - gpu.idle_watts * seconds
        times = np.unique(np.concatenate([seconds for seconds, _ in self._tables.values()]))
        self._deadlines: list[float] = times[np.isfinite(times)].tolist()

    def equal(self) -> Split | None:
        """Plain DDP at the highest limits, if every GPU was profiled at such a batch."""
        sizes = apportion(self.global_batch, [1] * len(self.gpus))
        fits = all(size <= gpu.largest_batch for size, gpu in zip(sizes, self.gpus, strict=True))
        return predict(self.gpus, sizes, self.highest) if fits else None

    def fastest(self) -> Split:
        """The best shares at the highest limits: what a slowdown is relative to."""
        highest = {model: limits[:1] for model, limits in self._limits.items()}
        first = bisect.bisect_left(self._deadlines, True, key=lambda time: self._within(time, highest) is not None)
        if first == len(self._deadlines):
            largest = " + ".join(str(gpu.largest_batch) for gpu in self.gpus)
            raise UsageError(
                f"A global batch of {self.global_batch} does not fit the largest batches profiled ({largest}). "
                "Lower --batch_size, or profile larger batches."
            )
        found = self._within(self._deadlines[first], highest)
        assert found is not None
        return found

    def best(self, objective: Objective) -> Split:
        fastest = self.fastest()
        latest = objective.max_slowdown * fastest.seconds
        deadlines = [time for time in self._deadlines if fastest.seconds / 1.1 <= time <= latest]
        tried = deadlines[:: -max(1, -(-len(deadlines) // MAX_DEADLINES))]
        splits = [self._within(time, self._limits) for time in tried]
        allowed = [fastest, *(split for split in splits if split is not None and split.seconds <= latest)]
        return min(allowed, key=lambda split: objective.cost(split.joules, split.seconds, sum(self.highest)))

    def _within(self, deadline: float, limits: Mapping[str, list[int]]) -> Split | None:
        """The least energy if the step lasts `deadline`, or None if no split is that fast."""
        by_model, choices = [], []
        for model, members in self._members.items():
            options = [_Knapsack([self._costs(i, limit, deadline) for i in members]) for limit in limits[model]]
            costs = np.stack([option.costs for option in options])
            by_model.append(costs.min(axis=0))
            choices.append((options, costs.argmin(axis=0)))
        whole = _Knapsack(by_model)
        if not np.isfinite(whole.costs[-1]):
            return None
        parts, watts = [0] * len(self.gpus), [0] * len(self.gpus)
        for (model, members), (options, cheapest), total in zip(
            self._members.items(), choices, whole.divide(self._parts), strict=True
        ):
            for index, own in zip(members, options[cheapest[total]].divide(total), strict=True):
                parts[index], watts[index] = own, limits[model][cheapest[total]]
        return predict(self.gpus, apportion(self.global_batch, parts), watts)

    def _costs(self, index: int, limit: int, deadline: float) -> Floats:
        seconds, joules = self._tables[index, limit]
        return np.where(seconds <= deadline, joules, np.inf)


class _Knapsack:
    """`costs[n]` is the least cost of dividing n parts among the members, each of which has such a list of its own."""

    def __init__(self, members: Sequence[Floats]) -> None:
        self.costs = members[0]
        self._takes = []
        for own in members[1:]:
            counts = np.flatnonzero(np.isfinite(own)) if np.isfinite(own).any() else np.array([0])
            rest = np.arange(len(own))[:, None] - counts
            options = np.where(rest >= 0, self.costs[rest], np.inf) + own[counts]
            self._takes.append(counts[options.argmin(axis=1)])
            self.costs = options.min(axis=1)

    def divide(self, total: int) -> list[int]:
        parts = []
        for takes in reversed(self._takes):
            parts.append(int(takes[total]))
            total -= parts[-1]
        return [total, *reversed(parts)]
