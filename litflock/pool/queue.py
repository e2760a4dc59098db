"""The pool's folder: its jobs, their states, and the requests that other commands leave for the server.

Each file has one writer: `submit` writes a job, `cancel` and `shutdown` leave empty files, the server writes states.
"""

import errno
import os
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from litflock.common.errors import UsageError
from litflock.common.formats import read_json, write_json
from litflock.outputs.terminal import quoted

JOB_VERSION = 1
ENDED = ("done", "failed", "cancelled")
#: `status` holds the server's lock for an instant when it looks, so a server that starts tries for this long.
LOCK_SECONDS = 1.0


class Job:
    def __init__(self, folder: Path) -> None:
        self.folder, self.number = folder, int(folder.name)
        self.log = folder / "log.txt"
        self.cancel_request = folder / "cancel"
        #: Exists once the job has taken a step, and so has made its output folder its own.
        self.began = folder / "began"

    def read(self) -> dict[str, Any]:
        path = self.folder / "job.json"
        content = read_json(path, "job", version=JOB_VERSION)
        if not isinstance(content.get("settings"), dict) or not isinstance(content.get("directory"), str):
            raise UsageError(f"The job {path} lacks its settings or its directory. Submit it again.")
        return content

    def state(self) -> dict[str, Any]:
        path = self.folder / "state.json"
        try:
            state = read_json(path, "job state", version=JOB_VERSION) if path.exists() else {}
        except UsageError as error:
            state = {"state": "failed", "error": str(error)}
        state = {"state": "queued", "attempts": 0, **state}
        if state["state"] == "queued" and self.cancel_request.exists():
            state["state"] = "cancelled"
        return state

    def update(self, **changes: Any) -> None:
        write_json(self.folder / "state.json", {**self.state(), **changes}, version=JOB_VERSION)


class Queue:
    """A job runs code as the server's user, so a folder that anyone else can write to is refused."""

    def __init__(self, path: str | os.PathLike[str], *, create: bool = False) -> None:
        if not hasattr(os, "fork"):
            raise UsageError("The pool forks its workers, which this system cannot. Use WSL, or `litflock sweep`.")
        self.path = Path(path).expanduser().absolute()
        self.shutdown_request = self.path / "shutdown"
        self.stop_request = self.path / "shutdown-now"
        self._jobs, self._lock = self.path / "jobs", self.path / "serve.lock"
        self._ended: set[str] = set()
        if not create and not self._jobs.is_dir():
            raise UsageError(f"{self.path} is not a pool. Check the path, or start one with `litflock pool serve`.")
        for folder in (self.path, self._jobs):
            try:
                folder.mkdir(0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise UsageError(f"Cannot make the folder {folder}: {error.strerror}. Choose another.") from None
            _check_private(folder)

    def submit(self, content: dict[str, Any]) -> Job:
        """The job appears whole, under the next free number."""
        draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=self._jobs))
        write_json(draft / "job.json", {"submitted_at": time.time(), **content}, version=JOB_VERSION)
        number = max((job.number for job in self.jobs()), default=0)
        while True:
            number += 1
            try:
                return Job(draft.rename(self._jobs / f"{number:06d}"))
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                    raise

    def jobs(self) -> list[Job]:
        return self._listed(set())

    def job(self, number: int) -> Job:
        for job in self.jobs():
            if job.number == number:
                return job
        raise UsageError(f"There is no job {number}. `litflock pool status {quoted(self.path)}` lists the jobs.")

    def next_job(self) -> Job | None:
        """The oldest that has not ended. One that a dead pool left running comes first, being the oldest."""
        for job in self._listed(self._ended):
            if job.state()["state"] not in ENDED:
                return job
            self._ended.add(job.folder.name)
        return None

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Be the one server. The system lets go of the lock however this process ends."""
        deadline = time.monotonic() + LOCK_SECONDS
        with self._lock.open("a") as lock:
            while not _try_lock(lock, shared=False):
                if time.monotonic() > deadline:
                    raise UsageError(f"A pool already serves {self.path}. Stop it with `litflock pool shutdown`.")
                time.sleep(0.05)
            self.shutdown_request.unlink(missing_ok=True)
            self.stop_request.unlink(missing_ok=True)
            yield

    def is_served(self) -> bool:
        """Never ask this in the server: closing the file would release its own lock."""
        if not self._lock.exists():
            return False
        with self._lock.open() as lock:
            return not _try_lock(lock, shared=True)

    def _listed(self, skip: set[str]) -> list[Job]:
        with os.scandir(self._jobs) as entries:
            names = {entry.name for entry in entries if entry.name.isdecimal() and entry.is_dir()}
        skip &= names  # The number of a job that was deleted may be given out again.
        return [Job(self._jobs / name) for name in sorted(names - skip, key=int)]


def _check_private(folder: Path) -> None:
    status = folder.stat()
    if status.st_uid != os.getuid():
        raise UsageError(f"{folder} belongs to another user, who could run code as you. Use a folder of your own.")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise UsageError(f"Others can write to {folder}, and so could run code as you. Stop that with chmod go-w.")


def _try_lock(file: Any, *, shared: bool) -> bool:
    import fcntl

    # Unlike flock's, this lock does not pass to forked workers, which may outlive a killed server for a moment.
    try:
        fcntl.lockf(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
