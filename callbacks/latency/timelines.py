"""Changes of phase, turned into seconds per phase."""

from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

Receiver = Callable[[dict[str, float]], None]


class HostTimeline:
    """Reads a monotonic clock at each change of phase. Steps follow each other without a gap, until a `pause`."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._phase: str | None = None
        self._since = 0.0
        self._seconds: dict[str, float] = {}

    def switch(self, phase: str) -> None:
        now = self._clock()
        if self._phase:
            self._seconds[self._phase] = self._seconds.get(self._phase, 0.0) + now - self._since
        self._phase, self._since = phase, now

    def end_step(self, receiver: Receiver | None) -> None:
        """Close the step. `receiver` gets its seconds per phase, at the latest on the next `pause`."""
        self.switch("other")
        seconds, self._seconds = self._seconds, {}
        if receiver:
            receiver(seconds)

    def wait_for_device(self) -> None:
        """On the CPU, work is done when its call returns."""

    def pause(self) -> None:
        """Forget the time since the last step, and count nothing until the next change of phase."""
        self._phase, self._seconds = None, {}


class CudaTimeline:
    """Puts an event on the stream at each change of phase, and reads a step's events once the GPU has passed them.

    So phases are the GPU's time: loading that overlaps its work is no wait.
    """

    MAX_UNREAD_STEPS = 256

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[tuple[str, Any]] = []
        self._unread: deque[tuple[list[tuple[str, Any]], Receiver]] = deque()

    def switch(self, phase: str) -> None:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        self._marks.append((phase, event))

    def end_step(self, receiver: Receiver | None) -> None:
        self.switch("other")
        if receiver:
            self._unread.append((self._marks, receiver))
        self._marks = self._marks[-1:]
        while self._unread and (self._unread[0][0][-1][1].query() or len(self._unread) > self.MAX_UNREAD_STEPS):
            self._read_oldest()

    def wait_for_device(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()

    def pause(self) -> None:
        self._marks = []
        while self._unread:
            self._read_oldest()

    def _read_oldest(self) -> None:
        marks, receiver = self._unread.popleft()
        seconds: dict[str, float] = {}
        for (phase, start), (_, end) in pairwise(marks):
            start.synchronize()
            end.synchronize()
            seconds[phase] = seconds.get(phase, 0.0) + start.elapsed_time(end) / 1e3
        receiver(seconds)
