"""Times one rank's steps and gaps, and lets the worker into the gaps."""

import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from typing_extensions import override

from litflock.callbacks.harvest.pacing import Pacer, Step
from litflock.callbacks.harvest.report import Tally
from litflock.callbacks.harvest.worker import SlicedWorker
from litflock.common.events import StrategyListener


@dataclass
class _OpenStep:
    began: float
    images_before: int
    #: By name and visit, since a step may pass the same place more than once.
    gaps: dict[Hashable, float] = field(default_factory=dict)
    visits: Counter[str] = field(default_factory=Counter)
    filled: float = 0.0


class StepWatcher(StrategyListener):
    """A step runs from the end of the one before, so that it includes loading and any wait between the two."""

    def __init__(self, pacer: Pacer, worker: SlicedWorker | None, device: torch.device) -> None:
        self.pacer, self.worker, self.device = pacer, worker, device
        self._warming, self._alone, self.harvesting = Tally(), Tally(), Tally()
        self._step: _OpenStep | None = None
        self.paused = False
        self._gap_began = self._busy_before = 0.0

    @property
    def alone(self) -> Tally:
        """The undisturbed steps. The warm-up counts only in a run that ends within it."""
        return self._alone if self._alone.steps else self._warming

    def begin_step(self) -> None:
        if self._step is None:
            self._step = _OpenStep(self._now(), self._images())

    def end_step(self) -> None:
        step, self._step = self._step, _OpenStep(self._now(), self._images())
        if step is not None:
            seconds = self._step.began - step.began
            undisturbed = self._warming if self.pacer.is_warming_up else self._alone
            tally = self.harvesting if self.worker and self.pacer.share and not self.paused else undisturbed
            tally.add(seconds, sum(step.gaps.values()), step.filled, self._step.images_before - step.images_before)
            if not self.paused:
                self.pacer.record(Step(seconds, step.gaps))

    def interrupt(self) -> None:
        """What comes now, such as validation, belongs to no step."""
        self._step = None

    @override
    def on_idle_start(self, gap: str) -> None:
        if self._step is not None:
            self._step.visits[gap] += 1
            self._gap_began = self._now()
            if self.worker is not None:
                self._busy_before = self.worker.busy_seconds
                self.worker.start(0.0 if self.paused else self.pacer.budget((gap, self._step.visits[gap])))

    @override
    def on_idle_end(self, gap: str) -> None:
        if self._step is not None:
            seconds = self._step.gaps[gap, self._step.visits[gap]] = self._now() - self._gap_began
            if self.worker is not None:
                self.worker.stop()
                # What a slice runs past the gap's end is no filled idle time.
                self._step.filled += min(seconds, self.worker.busy_seconds - self._busy_before)

    def _images(self) -> int:
        return self.worker.job.images if self.worker else 0

    def _now(self) -> float:
        # On a GPU the host runs ahead, and a wait for other ranks blocks only the stream.
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        return time.perf_counter()
