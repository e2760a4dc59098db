"""What one rank has measured."""

from collections.abc import Mapping
from typing import Any

from litflock.callbacks.latency.distribution import Distribution
from litflock.common.pacing import Request

PHASES = ("data", "copy", "forward", "backward", "optimizer", "communication", "other")


class StepRecord:
    """Each step's duration, whole and by phase.

    `waits_are_hidden` says that the rank also waits for others inside its forward and backward passes.
    """

    def __init__(self, waits_are_hidden: bool = False) -> None:
        self.waits_are_hidden = waits_are_hidden
        self.step = Distribution()
        self.phases = {phase: Distribution() for phase in PHASES}
        #: None once a batch could not be counted.
        self.samples: int | None = 0
        self.requests: RequestRecord | None = None

    def add(self, seconds: Mapping[str, float], samples: int | None) -> None:
        for phase, distribution in self.phases.items():
            distribution.add(seconds.get(phase, 0.0))
        self.step.add(sum(seconds.values()))
        self.samples = None if samples is None or self.samples is None else self.samples + samples

    def values(self) -> dict[str, Any]:
        """As arrays and numbers, for another process."""
        return {
            "waits_are_hidden": self.waits_are_hidden,
            "samples": self.samples,
            "step": self.step.values(),
            "phases": [distribution.values() for distribution in self.phases.values()],
            "requests": self.requests and self.requests.values(),
        }

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "StepRecord":
        record = cls(values["waits_are_hidden"])
        record.samples, record.step = values["samples"], Distribution.from_values(values["step"])
        record.phases = dict(zip(PHASES, map(Distribution.from_values, values["phases"]), strict=True))
        record.requests = values["requests"] and RequestRecord.from_values(values["requests"])
        return record

    @property
    def elapsed(self) -> float:
        """Seconds that the steps took, with the pauses between requests."""
        return self.step.total + (self.requests.slept if self.requests else 0.0)


class RequestRecord:
    """Each request's latency from its due time, which is its queueing plus its service."""

    def __init__(self) -> None:
        self.latency, self.queueing, self.service = Distribution(), Distribution(), Distribution()
        self.slept = 0.0
        self._busy = 0.0
        self._arrival_span = 0.0
        self._last_end = float("-inf")
        self._last_queueing = 0.0

    def add(self, request: Request, ended: float) -> None:
        self._last_queueing = request.started - request.due
        self.latency.add(ended - request.due)
        self.queueing.add(self._last_queueing)
        self.service.add(ended - request.started)
        self.slept += request.slept
        self._busy += ended - max(request.due, self._last_end)
        self._arrival_span += request.gap or 0.0
        self._last_end = ended

    def values(self) -> dict[str, Any]:
        """As arrays and numbers, for another process. The clock's reading means nothing there."""
        return {
            "distributions": [each.values() for each in (self.latency, self.queueing, self.service)],
            "seconds": [self.slept, self._busy, self._arrival_span, self._last_queueing],
        }

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "RequestRecord":
        record = cls()
        record.latency, record.queueing, record.service = map(Distribution.from_values, values["distributions"])
        record.slept, record._busy, record._arrival_span, record._last_queueing = values["seconds"]
        return record

    @property
    def load(self) -> float | None:
        """Seconds of work that arrived per second. None in a closed loop."""
        return self._busy / self._arrival_span if self._arrival_span else None

    @property
    def overloaded(self) -> bool:
        """Whether work came faster than it was done, and the queue was still growing at the end."""
        return (self.load or 0.0) > 1 and self._last_queueing > max(self.queueing.mean, self.service.mean)
