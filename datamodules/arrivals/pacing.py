"""Batches handed out at their requests' due times."""

import itertools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from litflock.common.batches import endless
from litflock.common.errors import UsageError
from litflock.common.pacing import Request
from litflock.datamodules.arrivals.schedule import Arrivals


def check_request_count(requests: int, warmup: int) -> None:
    if warmup < 0:
        raise UsageError(f"The warm-up is {warmup} steps. Give 0 or more.")
    if requests <= warmup:
        raise UsageError(
            f"{requests} requests leave nothing to measure after {warmup} warm-up steps. "
            f"Ask for more than {warmup} requests, or for a shorter warm-up."
        )


def paced(
    arrivals: Arrivals, clock: Callable[[], float] = time.perf_counter, sleep: Callable[[float], Any] = time.sleep
) -> Iterator[Request]:
    """Yield each request once it is due. Due times do not move when the server falls behind."""
    due = clock()
    for gap in arrivals.gaps():
        free = started = clock()
        due = free if gap is None else due + gap
        if due > free:
            sleep(due - free)
            started = clock()
        yield Request(due=due, started=max(started, due), gap=gap, slept=started - free)


class PacedLoader:
    """Any data loader as a stream of requests. With it, `LatencyProfiler` reports latency from the due time.

    Args:
        loader: The batches. It starts again when it runs out.
        arrivals: When each request is due.
        requests: How many batches to hand out, the warm-up included.
        warmup: How many go first without a pause and unmeasured, so that a slow start leaves no queue behind.
        clock: Monotonic seconds. With `sleep`, it lets a simulation stand in for real time.
        sleep: Waits that many seconds.

    Example:
        >>> list(PacedLoader(["a", "b"], Arrivals("uniform", rps=1000), requests=3, warmup=1))
        ['a', 'b', 'a']
    """

    def __init__(
        self,
        loader: Iterable[Any],
        arrivals: Arrivals,
        requests: int = 1000,
        warmup: int = 10,
        *,
        clock: Callable[[], float] | None = None,
        sleep: Callable[[float], Any] | None = None,
    ) -> None:
        check_request_count(requests, warmup)
        self.loader, self.arrivals, self.requests, self.warmup = loader, arrivals, requests, warmup
        self.clock, self.sleep = clock or time.perf_counter, sleep or time.sleep
        self.request: Request | None = None
        if note := arrivals.repetition_note(requests - warmup):
            warnings.warn(note, stacklevel=2)

    def __len__(self) -> int:
        # Without a length, Lightning would fetch one batch ahead, and so wait for the wrong request.
        return self.requests

    def __iter__(self) -> Iterator[Any]:
        batches = endless(
            self.loader, "The loader has no batches left. Give one that has some and that can start again."
        )
        for _ in range(self.warmup):
            now = self.clock()
            self.request = Request(due=now, started=now, measured=False)
            yield next(batches)
        for request in itertools.islice(paced(self.arrivals, self.clock, self.sleep), self.requests - self.warmup):
            self.request = request
            yield next(batches)
