"""Rank 0's side of the pool: which job runs next, and what became of it."""

import time
from collections.abc import Sequence
from typing import Any

from litflock.common.errors import UsageError
from litflock.launching.world import World
from litflock.pool.jobs import job_settings, job_size
from litflock.pool.queue import Job, Queue

#: A job whose process is killed from outside, as when memory runs out, fails at this many kills.
MOST_KILLS = 3


class WorkerError(UsageError):
    """A worker of the pool cannot start, has died or does not answer."""


class Dispatcher:
    """With `drain`, the pool stops once the queue is empty."""

    def __init__(self, queue: Queue, world: World, *, drain: bool) -> None:
        self.queue, self.world, self.drain = queue, world, drain
        self.job: Job | None = None
        self.stopping = False
        self._failed_starts = 0

    def next_order(self) -> dict[str, Any] | None:
        """What the runners need to know of the next job, which from now on counts as running."""
        while not self._asked_to_stop() and (job := self.queue.next_job()):
            if job.cancel_request.exists():
                self._end(job, "cancelled")
                continue
            try:
                content = job.read()
                size = job_size(content["settings"], self.world)
            except UsageError as error:
                self._end(job, "failed", error=str(error))
                continue
            settings = {"out": str(job.folder / "run"), **job_settings(content), "measure_idle": True}
            # Before its first step, a checkpoint under --out would be another run's.
            if job.began.exists():
                settings |= {"resume": True, "overwrite": False}
            job.update(state="running", attempts=job.state()["attempts"] + 1, started_at=time.time())
            self.job = job
            print(f"Job {job.number} started.", flush=True)
            paths = {"directory": content["directory"], "log": str(job.log), "began": str(job.began)}
            return {"settings": settings, "size": size, **paths}
        self.stopping = self.drain or self._asked_to_stop()
        return None

    def wants_abort(self) -> bool:
        if self.job is None:
            return self.stopping
        return self.job.cancel_request.exists() or self.queue.stop_request.exists()

    def conclude(self, outcomes: Sequence[dict[str, Any]]) -> None:
        """Record the end of a round, from each rank's outcome."""
        job, self.job = self.job, None
        failures = [(outcome["at"], rank, outcome) for rank, outcome in enumerate(outcomes) if "error" in outcome]
        _, rank, first = min(failures, default=(0, 0, None))
        self.stopping = self.stopping or self._asked_to_stop()
        self._failed_starts = 0 if job or self.stopping else self._failed_starts + 1
        if job is None:
            if first and self._failed_starts >= MOST_KILLS:
                raise WorkerError(f"The pool's workers cannot start. Rank {rank}: {first['error']}")
        elif not job.folder.exists():
            print(f"Job {job.number} was deleted while it ran.", flush=True)
        elif first is None:
            self._end(job, "done", results=outcomes[0]["results"])
        elif job.cancel_request.exists():
            self._end(job, "cancelled")
        elif self.queue.stop_request.exists():
            job.update(state="queued")
        elif first["killed"] and (kills := job.state().get("kills", 0) + 1) < MOST_KILLS:
            job.update(state="queued", kills=kills)
        else:
            self._end(job, "failed", error=first["error"], failed_rank=rank)

    def _asked_to_stop(self) -> bool:
        return self.queue.shutdown_request.exists() or self.queue.stop_request.exists()

    def _end(self, job: Job, state: str, **facts: Any) -> None:
        job.update(state=state, ended_at=time.time(), **facts)
        print(f"Job {job.number} {state}" + (f": {facts['error']}" if "error" in facts else "."), flush=True)
