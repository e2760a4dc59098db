"""Durations in bounded memory."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
from hdrh.histogram import HdrHistogram

_LONGEST_NS = 7 * 86_400 * 10**9
# `record_value` for each phase of each step is slow on cold caches, so values go in a batch at a time.
_BATCH = 1024
CURVE_PERCENTILES = (0, 1, 2, *range(5, 95, 5), *range(91, 100), 99.5, 99.8, 99.9, 99.95, 99.99, 100)


def _new_histogram() -> HdrHistogram:
    return HdrHistogram(1, _LONGEST_NS, 3)


@cache
def _slot_starts() -> np.ndarray:
    """The nanoseconds at which each of the histogram's slots starts, and at which the last one ends."""
    histogram = _new_histogram()
    return np.array([histogram.get_value_from_index(slot) for slot in range(histogram.counts_len + 1)], dtype=float)


class Distribution:
    """Durations from a nanosecond to a week, in 330 kB. Percentiles are good to 0.1%; mean and maximum are exact."""

    def __init__(self) -> None:
        self._histogram, self._starts = _new_histogram(), _slot_starts()
        self._unsorted: list[float] = []
        self.count = 0
        self.total = 0.0
        self.longest = 0.0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.total += seconds
        if seconds > self.longest:
            self.longest = seconds
        self._unsorted.append(seconds)
        if len(self._unsorted) == _BATCH:
            self._counts()

    @classmethod
    def merged(cls, parts: Iterable["Distribution"]) -> "Distribution":
        whole = cls()
        for part in parts:
            whole._counts()[:] += part._counts()
            whole.count += part.count
            whole.total += part.total
            whole.longest = max(whole.longest, part.longest)
        return whole

    def values(self) -> list[Any]:
        """As arrays and numbers, for another process. Only the slots in use are listed."""
        slots = self._counts().nonzero()[0]
        return [slots, self._counts()[slots], self.count, self.total, self.longest]

    @classmethod
    def from_values(cls, values: Sequence[Any]) -> "Distribution":
        copy = cls()
        slots, counts, copy.count, copy.total, copy.longest = values
        copy._counts()[slots] = counts
        return copy

    @property
    def mean(self) -> float:
        return self.total / self.count

    def percentiles(self, levels: Sequence[float]) -> list[float]:
        """For each level, the shortest duration that at least that per cent of the samples do not exceed."""
        # HdrHistogram's own percentiles round the rank to the nearest, which is one sample short half of the time.
        ranks = [max(1, math.ceil(Fraction(str(level)) * self.count / 100)) for level in levels]
        slots = np.searchsorted(self._counts().cumsum(), ranks)
        return np.minimum((self._starts[slots + 1] - 1) / 1e9, self.longest).tolist()

    def summary(self) -> dict[str, float]:
        """The reported figures, in milliseconds."""
        figures = [*self.percentiles([50, 95, 99]), self.mean, self.longest]
        names = ("p50_ms", "p95_ms", "p99_ms", "mean_ms", "max_ms")
        return {name: 1e3 * seconds for name, seconds in zip(names, figures, strict=True)}

    def curve(self) -> list[list[float]]:
        """`[percentile, milliseconds]` pairs, from the shortest duration to the longest."""
        durations = self.percentiles(CURVE_PERCENTILES)
        return [[level, 1e3 * seconds] for level, seconds in zip(CURVE_PERCENTILES, durations, strict=True)]

    def _counts(self) -> np.ndarray:
        """The histogram's counts, brought up to date."""
        counts = np.frombuffer(self._histogram.counts, dtype=np.int64)
        nanoseconds = np.clip(np.rint(1e9 * np.array(self._unsorted)), 0, _LONGEST_NS)
        np.add.at(counts, np.searchsorted(self._starts, nanoseconds, side="right") - 1, 1)
        self._unsorted.clear()
        return counts

    def __reduce__(self) -> tuple[Any, ...]:
        return Distribution.from_values, (self.values(),)
