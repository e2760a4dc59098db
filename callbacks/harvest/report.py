"""The figures of a harvest: per rank, and for the whole job."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass
class Tally:
    """One rank's sums over the steps of one kind: with harvesting, or without."""

    steps: int = 0
    seconds: float = 0.0
    idle_seconds: float = 0.0
    filled_seconds: float = 0.0
    images: int = 0

    def add(self, seconds: float, idle_seconds: float, filled_seconds: float, images: int) -> None:
        self.steps += 1
        self.seconds += seconds
        self.idle_seconds += idle_seconds
        self.filled_seconds += filled_seconds
        self.images += images


def rank_figures(alone: Tally, harvesting: Tally) -> dict[str, Any]:
    """Means per step. Idle time is taken from the undisturbed steps, so that a harvest cannot stretch it."""
    current = harvesting if harvesting.steps else alone
    steps, alone_steps = max(1, current.steps), max(1, alone.steps)
    return {
        "foreground_ms_per_step": 1e3 * current.seconds / steps,
        "undisturbed_ms_per_step": 1e3 * alone.seconds / alone_steps,
        "idle_ms_per_step": 1e3 * alone.idle_seconds / alone_steps,
        "device_ms_per_step": 1e3 * (alone.seconds - alone.idle_seconds) / alone_steps,
        "filled_ms_per_step": 1e3 * current.filled_seconds / steps,
        "background_images_per_step": current.images / steps,
    }


def job_figures(ranks: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Step times are the slowest rank's; the rest are sums over ranks."""
    slowest = ("foreground_ms_per_step", "undisturbed_ms_per_step")
    summed = ("idle_ms_per_step", "device_ms_per_step", "filled_ms_per_step", "background_images_per_step")
    return {
        **{key: max(rank[key] for rank in ranks) for key in slowest},
        **{key: sum(rank[key] for rank in ranks) for key in summed},
    }
