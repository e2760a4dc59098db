"""Arithmetic on an accountant's history. Epsilon grows with each step, with less noise and with a higher rate."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate

#: Runs of equal steps: the noise multiplier, the sampling rate and the number of steps.
History = list[tuple[float, float, int]]


def steps_in(history: History) -> int:
    return sum(steps for _, _, steps in history)


def extended(history: History, noise: float, rate: float, steps: int) -> History:
    noise, rate = float(noise), min(1.0, float(rate))
    if steps <= 0:
        return history
    if history and history[-1][:2] == (noise, rate):
        return [*history[:-1], (noise, rate, history[-1][2] + steps)]
    return [*history, (noise, rate, int(steps))]


def worst_of(histories: Iterable[History]) -> History:
    """A history whose epsilon is at least that of each, at every delta: each step is as costly as anyone's."""
    distinct = {tuple(history): list(accumulate(steps for _, _, steps in history)) for history in histories}
    if len(distinct) == 1:
        return list(next(iter(distinct)))
    worst: History = []
    done = 0
    for end in sorted({end for ends in distinct.values() for end in ends}):
        runs = [history[bisect_left(ends, end)] for history, ends in distinct.items() if ends and ends[-1] >= end]
        worst[-1:] = extended(worst[-1:], min(run[0] for run in runs), max(run[1] for run in runs), end - done)
        done = end
    return worst


def as_one_run(history: History) -> History:
    """The same for an accountant that knows only one noise multiplier and one rate."""
    if not history:
        return []
    return [(min(run[0] for run in history), max(run[1] for run in history), steps_in(history))]
