"""Find out which process is dead or stalled, tell all the others, and make sure that each one ends."""

import os
import sys
import threading
import time
from collections.abc import Sequence

from torch import AcceleratorError
from torch.distributed import Store

from litflock.strategies.gossip.net.group.nccl import NcclTraffic

POLL_SECONDS = 0.5
ROLL_CALL_SECONDS = 4.0
GRACE_SECONDS = 10.0
#: How long a card may wait before its process checks that the others are alive.
PROBE_SECONDS = 2.0


class Watchdog(threading.Thread):
    """A process that waits too long often waits for one that is itself waiting, so blame needs a roll call.

    It goes through the job's key-value store. A dead process gives no answer, and a stalled one answers that it
    is not waiting for anybody.
    """

    def __init__(
        self, store: Store, rank: int, names: Sequence[str], timeout: float, nccl: NcclTraffic | None = None
    ) -> None:
        super().__init__(name="litflock-watchdog", daemon=True)
        self._store, self._rank, self._names, self._timeout = store, rank, names, timeout
        self._nccl = nccl
        #: When the main thread began to wait for other processes; None while it computes.
        self.waiting_since: float | None = None
        self._verdict: str | None = None
        self._own_failure: str | None = None
        self._alarmed, self._decided, self._stopped = threading.Event(), threading.Event(), threading.Event()

    @property
    def is_alarmed(self) -> bool:
        """Whether the main thread knows that the job has failed."""
        return self._alarmed.is_set()

    def diagnose(self, suspect: int | None) -> str:
        """Say who broke the job, after a wait for `suspect` (None: for all) has failed."""
        self._raise_alarm()
        return self._cause(suspect)

    def report_failure(self, reason: str) -> None:
        """Tell the others why this process is about to end."""
        self._own_failure = f"{self._names[self._rank]} stopped: {reason}"
        self._raise_alarm()

    def stop(self) -> None:
        self._stopped.set()
        self.join(2 * POLL_SECONDS)

    def run(self) -> None:
        try:
            while not (self._alarmed.is_set() or self._overdue() or self._store.check(["alarm"])):
                if self._stopped.wait(POLL_SECONDS):
                    return
            self._verdict = self._roll_call()
        except RuntimeError:
            # Without the store there is no roll call. On Gloo, the main thread will miss its peers by itself.
            if self._nccl is None:
                return
        finally:
            self._decided.set()
        if self._nccl is not None and not self._stopped.is_set():
            # In a thread of its own, since an abort can hang too.
            threading.Thread(target=self._nccl.abort, name="litflock-abort", daemon=True).start()
        if not self._stopped.wait(GRACE_SECONDS):
            # The main thread is stuck where no exception can reach it.
            print(f"litflock: rank {self._rank} ends, because {self._cause()}.", file=sys.stderr, flush=True)
            os._exit(1)

    def _cause(self, suspect: int | None = None) -> str:
        # The store lives on rank 0's host. Without it there is no verdict, and a neighbour may be just a bystander.
        neighbour = f", and {self._names[suspect]} did not answer" if suspect else ""
        return self._verdict or f"{self._names[0]} died or cannot be reached{neighbour}"

    def _raise_alarm(self) -> None:
        self._alarmed.set()
        self._decided.wait(2 * ROLL_CALL_SECONDS)

    def _overdue(self) -> bool:
        on_card = _seconds_since(self._card_waiting_since())
        if self._nccl is not None and on_card > PROBE_SECONDS and self._nccl.has_lost_a_peer():
            return True
        return max(_seconds_since(self.waiting_since), on_card) > self._timeout

    def _card_waiting_since(self) -> float | None:
        try:
            return None if self._nccl is None else self._nccl.waiting_since()
        except AcceleratorError:
            return None  # The main thread gets the same error, and reports it as its own.

    def _roll_call(self) -> str:
        store, ranks = self._store, range(len(self._names))
        if self._own_failure:
            store.compare_set("verdict", "", self._own_failure)
        store.set("alarm", "raised")
        waiting = self.waiting_since is not None or self._card_waiting_since() is not None or self._alarmed.is_set()
        store.set(f"answer/{self._rank}", "waiting" if waiting else "busy")
        self._await_keys([f"answer/{rank}" for rank in ranks], ROLL_CALL_SECONDS, unless="verdict")
        if not store.check(["verdict"]):
            store.compare_set("verdict", "", self._judge())
        verdict = store.get("verdict").decode()
        store.set(f"told/{self._rank}", "yes")
        if self._rank == 0:
            # The store may end with this process.
            self._await_keys([f"told/{rank}" for rank in ranks], 3 * POLL_SECONDS)
        return verdict

    def _judge(self) -> str:
        keys = {name: f"answer/{rank}" for rank, name in enumerate(self._names)}
        if silent := [name for name, key in keys.items() if not self._store.check([key])]:
            return f"{' and '.join(silent)} died or cannot be reached"
        if busy := [name for name, key in keys.items() if self._store.get(key) == b"busy"]:
            return f"{' and '.join(busy)} stalled for over {self._timeout:g} s"
        return f"all processes waited for each other for over {self._timeout:g} s"

    def _await_keys(self, keys: list[str], seconds: float, unless: str | None = None) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not (self._store.check(keys) or (unless and self._store.check([unless]))):
            time.sleep(POLL_SECONDS / 5)


def _seconds_since(moment: float | None) -> float:
    return 0.0 if moment is None else time.monotonic() - moment
