"""Who is in the job. The store's `compare_set` puts all changes in one order, so two halves can never both go on."""

import json
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from litflock.strategies.gossip.errors import PeerError
from litflock.strategies.gossip.net.living.torch_store import open_store

#: A process whose heartbeat stops for this long is lost, unless the strategy's `timeout` is shorter.
LONGEST_SILENCE_SECONDS = 30.0
#: The hosts get at least this long to start, however short the `timeout`.
START_SECONDS = 20.0
_BEAT_SECONDS, _LOOK_SECONDS, _QUICKEST_LOOK_SECONDS = 0.2, 0.05, 0.0005
_MEMBERS, _FINISHED, _NEXT_JOB = "members", "finished", "next job"

#: By rank, the token of each member's present life. The one that has been in the job longest comes first.
Members = dict[int, str]


class MissedTheEndError(Exception):
    """The job finished while this rank was away."""


def serve_store(host: str, port: int) -> None:
    """Run a job's store apart from its hosts, so that any of them may fail. It returns only through a signal."""
    store = open_store(host, port, is_server=True, timeout=timedelta(seconds=LONGEST_SILENCE_SECONDS))
    print(f"The store listens on port {store.port}.", flush=True)
    while True:
        signal.pause()


@dataclass(eq=False)
class Poll:
    """A question with one answer for all: once each living voter has voted, the first to see it decides."""

    key: str
    #: With no voters, this process only waits for the result.
    voters: Iterable[str] = ()
    vote: Any = None
    decide: Callable[[dict[str, Any]], Any] = dict
    result: Any = None
    has_voted: bool = False
    opened: float = field(default_factory=time.monotonic)


class Membership(threading.Thread):
    """Talks to the store, which the main thread never does after the start, since a cut-off call would hang.

    Args:
        store: The job's store.
        rank: This process's rank among `size`.
        timeout: Seconds to wait for the others at the start.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        super().__init__(name="litflock-membership", daemon=True)
        self.rank, self.token = rank, uuid.uuid4().hex
        self.silence = min(timeout, LONGEST_SILENCE_SECONDS)
        #: Guards all attributes, and is notified of every change.
        self.changed = threading.Condition(lock := threading.RLock())
        self._looked = threading.Condition(lock)
        #: Called in this thread with the lock held, at each look at the store.
        self.on_look: Callable[[], None] = lambda: None
        #: The same without the lock, for what may block.
        self.after_look: Callable[[], None] = lambda: None
        #: Whether the main thread is waiting for another process. The heartbeat says so.
        self.is_waiting = False
        #: Each member's last heartbeat: its number, whether it waits, and the last poll whose result it has read.
        self.beats: dict[str, list[Any]] = {}
        self._last_read, self._beat, self._quiet_for = "", 0, dict[str, float]()
        self._polls: list[Poll] = []
        self._accused: set[str] = set()
        self._forgotten: list[str] = []
        self._wants_in = self._is_lost = self._was_out_of_touch = self._is_stopped = False
        self._wake = threading.Event()
        #: The tokens of all former members. A new life has a new token.
        self.gone: set[str] = set()
        self._jobs = dist.PrefixStore(f"litflock/{os.getenv('TORCHELASTIC_RESTART_COUNT', '0')}", store)
        self._has_finished = False
        try:
            self._job, self.store, self.latest = self._find_job(size, time.monotonic() + max(timeout, START_SECONDS))
        except dist.DistError:
            raise self._lost_store() from None
        #: When the latest whole look at the store began.
        self._contact = time.monotonic()

    # For the main thread

    def accuse(self, token: str) -> None:
        with self.changed:
            self._accused.add(token)
        self._wake.set()

    def ask_to_join(self) -> None:
        self._wants_in = True
        self._wake.set()

    def open(self, poll: Poll) -> Poll:
        with self.changed:
            self._polls.append(poll)
        self._wake.set()
        return poll

    def forget(self, poll: Poll) -> None:
        """Remove a poll whose result all have read from the store."""
        with self.changed:
            self._forgotten += [poll.key, f"{poll.key}/{self.token}"]

    def catch_up(self, age: float = 0.0) -> None:
        """Wait until what this process knows is at most `age` seconds old. After a freeze, it is much older."""
        since = time.monotonic() - age
        with self.changed:
            # In short waits, so that a freeze in the middle counts as one of them.
            for _ in range(int(self.silence / _LOOK_SECONDS) + 1):
                if self._is_lost or self._contact >= since:
                    break
                self._wake.set()
                self._looked.wait_for(lambda: self._is_lost or self._contact >= since, _LOOK_SECONDS)
            if self._is_lost or self._contact < since:
                self._lose_store()
                raise self._lost_store()

    @property
    def may_be_replaced(self) -> bool:
        """Whether the others may have gone on without this process. They cannot if it saw the store die."""
        return self.token in self.gone or self._was_out_of_touch

    def check_contact(self) -> None:
        self.catch_up(self.silence / 2)

    def have_all_read(self) -> bool:
        """Whether every member has the result of the poll that this one read last."""
        others = set(self.latest.values()) - {self.token}
        return self._is_lost or all(self.beats.get(token, [""])[-1] == self._last_read for token in others)

    def stop(self, has_finished: bool = False) -> None:
        self._has_finished, self._is_stopped = has_finished, True
        self._wake.set()
        self.join(1)

    def _lost_store(self) -> PeerError:
        return PeerError(
            f"Rank {self.rank} ends, because the job's store died or cannot be reached. It runs on rank 0 unless "
            "you start it apart, with `litflock store`."
        )

    # In this thread

    def run(self) -> None:
        last_beat = time.monotonic()
        try:
            while not self._is_stopped:
                self._wake.clear()
                began = time.monotonic()
                if (elapsed := began - last_beat) > _BEAT_SECONDS:
                    # A long gap means that this process or the store stood still, which is nobody else's silence.
                    self._listen(min(elapsed, 2 * _BEAT_SECONDS))
                    last_beat = began
                self._update_members()
                for poll in list(self._polls):
                    self._advance(poll)
                with self.changed:
                    self._contact = began
                    self._looked.notify_all()
                waited = min((time.monotonic() - poll.opened for poll in list(self._polls)), default=float("inf"))
                self._wake.wait(min(_LOOK_SECONDS, max(_QUICKEST_LOOK_SECONDS, waited / 10)))
            self._send_beat(self.store)
            if self._has_finished:
                self.store.set(f"{_FINISHED}/{self.rank}", "")
                self.store.set(_FINISHED, "")
        except RuntimeError:
            self._lose_store()

    def _lose_store(self) -> None:
        with self.changed:
            if not self._is_lost:
                self._is_lost, self._was_out_of_touch = True, time.monotonic() - self._contact > self.silence / 2
            self.changed.notify_all()

    def _find_job(self, size: int, deadline: float) -> tuple[str, dist.Store, Members]:
        """Form the job with the others, or find it running. The store may still hold one that has ended."""
        whole = self._jobs
        while True:
            number = whole.compare_set("job", "", "0").decode()
            store, hellos = dist.PrefixStore(number, whole), [f"hello/{rank}" for rank in range(size)]
            self._send_beat(store)
            store.set(f"hello/{self.rank}", self.token)
            while not store.check([_MEMBERS]):
                if store.check(hellos):
                    tokens = [token.decode() for token in store.multi_get(hellos)]
                    store.compare_set(_MEMBERS, "", _encoded(dict(enumerate(tokens)), set()))
                elif time.monotonic() > deadline:
                    missing = [rank for rank, key in enumerate(hellos) if not store.check([key])]
                    raise PeerError(f"Rank {self.rank} ends, because the ranks {missing} did not start in time.")
                time.sleep(_LOOK_SECONDS / 5)
            members, _ = _decoded(store.get(_MEMBERS))
            # A rank that has seen this job finish can only have come for the next one.
            if store.check([f"{_FINISHED}/{self.rank}"]):
                store.set(_NEXT_JOB, "")
            if self.token in members.values() or self._is_alive(store, members):
                return number, store, members
            if store.check([_FINISHED]) and not store.check([_NEXT_JOB]):
                store.set(f"{_FINISHED}/{self.rank}", "")
                raise MissedTheEndError
            whole.compare_set("job", number, str(int(number) + 1))

    def _is_alive(self, store: dist.Store, members: Members) -> bool:
        keys = [f"beat/{token}" for token in members.values()]
        before, deadline = store.multi_get(keys), time.monotonic() + self.silence
        while (is_quiet := store.multi_get(keys) == before) and time.monotonic() < deadline:
            time.sleep(_LOOK_SECONDS)
        return not is_quiet

    def _send_beat(self, store: dist.Store) -> None:
        self._beat += 1
        store.set(f"beat/{self.token}", json.dumps([self._beat, self.is_waiting, self._last_read]))

    def _listen(self, elapsed: float) -> None:
        self._send_beat(self.store)
        if self._jobs.get("job").decode() != self._job:
            # All members were silent, this one too, and a new job has taken the store.
            self.accuse(self.token)
        tokens = list(self.latest.values())
        beats = dict(zip(tokens, map(json.loads, self.store.multi_get([f"beat/{t}" for t in tokens])), strict=True))
        with self.changed:
            quiet = [token for token in tokens if beats[token] == self.beats.get(token)]
            self._quiet_for = {token: self._quiet_for.get(token, 0) + elapsed for token in quiet}
            self._accused.update(token for token, seconds in self._quiet_for.items() if seconds > self.silence)
            self.beats, forgotten, self._forgotten = beats, self._forgotten, []
            self.changed.notify_all()
        for key in forgotten:
            self.store.delete_key(key)

    def _update_members(self) -> None:
        stored = self.store.get(_MEMBERS)
        while True:
            members, gone = _decoded(stored)
            with self.changed:
                accused = set(self._accused)
            if self.token in members.values():
                # Only a member may accuse, so of two that accuse each other, one stays.
                self._wants_in = False
                wanted = {rank: token for rank, token in members.items() if token not in accused}
            else:
                may_enter = self._wants_in and self.rank not in members and self.token not in gone
                wanted = {**members, self.rank: self.token} if may_enter else members
            if wanted == members:
                break
            gone |= set(members.values()) - set(wanted.values())
            stored = self.store.compare_set(_MEMBERS, stored.decode(), _encoded(wanted, gone))
        with self.changed:
            is_new, self.latest, self.gone = (members, gone) != (self.latest, self.gone), members, gone
            self.on_look()
            if is_new:
                self.changed.notify_all()
        self.after_look()

    def _advance(self, poll: Poll) -> None:
        store = self.store
        if poll.voters and not poll.has_voted:
            store.set(f"{poll.key}/{self.token}", json.dumps(poll.vote))
            poll.has_voted = True
        voters = [token for token in poll.voters if token not in self.gone]
        keys = [f"{poll.key}/{token}" for token in voters]
        if store.check([poll.key]):
            result = store.get(poll.key)
        elif self.token in voters and store.check(keys):
            votes = dict(zip(voters, map(json.loads, store.multi_get(keys)), strict=True))
            result = store.compare_set(poll.key, "", json.dumps(poll.decide(votes)))
        else:
            return
        with self.changed:
            poll.result = json.loads(result)
            if poll.key.startswith("collective"):
                self._last_read = poll.key
            self._polls.remove(poll)
            self.changed.notify_all()


def _encoded(members: Members, gone: set[str]) -> str:
    return json.dumps([list(members.items()), sorted(gone)])


def _decoded(stored: bytes) -> tuple[Members, set[str]]:
    members, gone = json.loads(stored)
    return dict(members), set(gone)
