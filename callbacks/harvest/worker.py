"""Runs the background job on its own thread, only while the foreground waits.

A thread can stop in the middle of any model's forward or backward pass, and has its own autograd and autocast state.
The two jobs never compute at the same time.
"""

import math
import threading
import time
from collections import defaultdict, deque
from contextlib import nullcontext, suppress

import torch

from litflock.callbacks.harvest.ambient import AmbientState
from litflock.callbacks.harvest.job import BackgroundJob
from litflock.common.errors import UsageError


class _Closed(BaseException):
    """Unwinds the worker's thread."""


class SlicedWorker:
    """A slice is the work between two of the job's pauses. It starts only if it is expected to end in time."""

    def __init__(self, job: BackgroundJob, ambient: AmbientState) -> None:
        self.job = job
        #: Time spent on slices, in all.
        self.busy_seconds = 0.0
        self._ambient = ambient
        self._stream = torch.cuda.Stream(job.device) if job.device.type == "cuda" else None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(job.device))
        self._durations: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=3))
        self._slice, self._slice_began = 0, 0.0
        self._deadline, self._last_step = 0.0, math.inf
        self._go, self._parked = threading.Semaphore(0), threading.Semaphore(0)
        self._running = self._closed = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, name="litflock-harvest", daemon=True)
        self._thread.start()

    @property
    def next_slice_seconds(self) -> float:
        # The least of the last few: one slow run must not make a slice look too long for every gap from then on.
        return min(self._durations[self._slice], default=0.0)

    def start(self, seconds: float) -> None:
        """Work for at most `seconds` from now, or until `stop`."""
        if self.next_slice_seconds < seconds and self._error is None:
            self._deadline = time.perf_counter() + seconds
            self._ambient.swap()
            self._running = True
            self._go.release()

    def stop(self) -> None:
        """Return once the slice in progress has ended."""
        self._deadline = 0.0
        self._await_parking()

    def run_steps(self, steps: int) -> None:
        """Finish the step in progress, if there is one, and run `steps` more, with no pause."""
        steps += self._slice > 0
        if steps:
            busy, self._last_step = self.busy_seconds, self.job.steps + steps
            self.start(math.inf)
            self._await_parking()
            self.busy_seconds, self._last_step = busy, math.inf

    def close(self) -> None:
        with suppress(Exception):  # The job's error, which has been raised already or no longer matters.
            self.stop()
        self._closed = True
        self._go.release()
        self._thread.join()

    def _await_parking(self) -> None:
        if self._running:
            self._parked.acquire()
            self._running = False
            self._ambient.swap()
        if self._error is not None:
            raise UsageError(
                f"IdleHarvester's background job failed ({type(self._error).__name__}: {self._error}). "
                "Check that its model fits its data."
            ) from self._error

    def _work(self) -> None:
        try:
            self._await_turn()
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                while True:
                    self.job.step(self._next_slice)
                    self._next_slice(new_step=True)
        except _Closed:
            pass
        except BaseException as error:
            self._error = error
            self._parked.release()

    def _next_slice(self, new_step: bool = False) -> None:
        if self._stream:
            self._stream.synchronize()
        now = time.perf_counter()
        self._durations[self._slice].append(now - self._slice_began)
        self.busy_seconds += now - self._slice_began
        self._slice, self._slice_began = 0 if new_step else self._slice + 1, now
        if now + self.next_slice_seconds > self._deadline or self.job.steps >= self._last_step:
            self._parked.release()
            self._await_turn()

    def _await_turn(self) -> None:
        while not self._closed:
            self._go.acquire()
            self._slice_began = time.perf_counter()
            if self._slice_began < self._deadline:
                return
            self._parked.release()  # The gap ended before this thread woke.
        raise _Closed
