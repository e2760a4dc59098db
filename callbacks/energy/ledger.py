"""Joules, seconds and samples by phase, and the figures that follow from them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter

#: Amounts under keys such as "train/gpu" (joules), "train/seconds" and "val/samples".
Totals = dict[str, float]
KINDS = ("gpu", "cpu", "dram")


class Ledger:
    """Books one rank's counters, named "KIND:...", to the current phase. Each reading ends one span and starts the
    next, so no update of a counter is lost or counted twice."""

    def __init__(self, counters: Mapping[str, Callable[[], float]]) -> None:
        self.counters = counters
        self.phase: str | None = None
        self.samples = 0
        self._booked: Totals = {}
        self._readings: dict[str, float] = {}

    def switch(self, phase: str | None) -> None:
        """Book what has been spent, and go on in `phase`."""
        readings = {name: read() for name, read in self.counters.items()} | {"seconds": perf_counter()}
        if self.phase is not None:
            spent: Totals = defaultdict(float, {f"{self.phase}/samples": self.samples})
            for name, reading in readings.items():
                # A counter starts again from 0 when the driver reloads.
                spent[f"{self.phase}/{name.partition(':')[0]}"] += max(0.0, reading - self._readings[name])
            self._booked = added(self._booked, spent)
        self.phase, self.samples, self._readings = phase, 0, readings

    def take(self) -> Totals:
        """What was booked since the last call."""
        booked, self._booked = self._booked, {}
        return booked


def added(first: Mapping[str, float], second: Mapping[str, float]) -> Totals:
    return {key: first.get(key, 0.0) + second.get(key, 0.0) for key in {**first, **second}}


def over_ranks(ranks: Sequence[Totals]) -> Totals:
    """Joules and samples add up. The ranks' seconds pass side by side."""
    keys = {key for totals in ranks for key in totals}
    return {key: (max if key.endswith("/seconds") else sum)([t.get(key, 0.0) for t in ranks]) for key in sorted(keys)}


def figures(totals: Totals, *, needs_gpu: bool) -> dict[str, float]:
    """Named figures. One that was not measured is left out, and so is a sum without the GPUs, if they did the work."""

    def amount(name: str, phases: Sequence[str]) -> float:
        return sum(totals.get(f"{phase}/{name}", 0.0) for phase in phases)

    every_phase = sorted({key.partition("/")[0] for key in totals})
    found = {f"{kind}_joules": amount(kind, every_phase) for kind in KINDS if amount(kind, every_phase)}
    for prefix, phases in [("", every_phase), *((f"{phase}_", [phase]) for phase in every_phase)]:
        joules, seconds = sum(amount(kind, phases) for kind in KINDS), amount("seconds", phases)
        if not joules or not seconds or (needs_gpu and not amount("gpu", phases)):
            continue
        found |= {f"{prefix}joules": joules, f"{prefix}seconds": seconds, f"{prefix}watts": joules / seconds}
        if prefix and amount("samples", phases):
            found[f"{prefix}joules_per_sample"] = joules / amount("samples", phases)
    return found
