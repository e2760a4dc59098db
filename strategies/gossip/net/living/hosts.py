"""The hosts of a cluster that outlives some of them. They have no cards, and find each other at one known address."""

import atexit
import os
import signal
import socket
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from typing_extensions import override

from litflock.common.atomic import only_writer
from litflock.common.errors import UsageError
from litflock.common.messages import broadcast_value
from litflock.common.rendezvous import store_of_this_attempt
from litflock.strategies.gossip.errors import PeerError
from litflock.strategies.gossip.net.living.end import LivingEnd, Standing
from litflock.strategies.gossip.net.living.finish_notes import FinishNotes
from litflock.strategies.gossip.net.living.line import Line
from litflock.strategies.gossip.net.living.member import LONGEST_SILENCE_SECONDS, Member, MissedTheEndError, log
from litflock.strategies.gossip.net.living.notices import MEMBER, OUT, WITNESS, Notice
from litflock.strategies.gossip.net.living.quorum import Quorum

if TYPE_CHECKING:
    from litflock.strategies.gossip.net.living.wire import Wire

#: Every process keeps a link, with its threads, to every other.
MOST_PROCESSES = 64
#: The hosts get at least this long to start, however short the `timeout`.
_START_SECONDS = 20.0
# Outside a run's steps, one host may be busy for long, as with a download.
_SET_UP_SECONDS = 1800.0
#: How long too few hosts wait for a link to come back, before they end and are started again.
_PATIENCE_SECONDS = 2.0
_STORE, _ANY_SIZE = "the store", 2**48

#: By process, since a forked one must not take its parent's, and by the meeting place.
_jobs: dict[tuple[int, str, int], Standing] = {}
_latest: dict[int, "HostsEnd"] = {}


@dataclass(frozen=True, kw_only=True)
class Cluster:
    #: Where rank 0 listens, or else the store.
    host: str
    port: int
    has_store: bool
    least_nodes: int
    #: Whether a host that comes back is let in.
    admits: bool
    timeout: timedelta
    #: The run's.
    folder: str = "."


class HostsEnd(LivingEnd):
    """The first call joins or starts the job. If that has finished without this process, it exits with 0."""

    def __init__(self, cluster: Cluster, rank: int, ranks: NDArray[np.int64], device: torch.device) -> None:
        names = [f"rank {each}" for each in range(int(ranks.max()) + 1)]
        if len(names) > MOST_PROCESSES:
            raise UsageError(
                f"on_failure='continue' and max_staleness take up to {MOST_PROCESSES} processes, not {len(names)}."
            )
        key = os.getpid(), cluster.host, cluster.port
        if key not in _jobs or _jobs[key].is_closed:
            _jobs[key] = _enter(cluster, rank, dict(zip(names, np.bincount(ranks).tolist(), strict=True)))
        super().__init__(_jobs[key], names, rank, ranks, device)
        self._member = self._line.member
        self._member.describe = lambda name: self._describe(names.index(name))
        self._is_replaced = False
        _latest[os.getpid()] = self

    @property
    @override
    def is_first(self) -> bool:
        """Whether this process writes the job's files. One that wakes from a freeze finds out before it answers."""
        if super().is_first and not (self._is_replaced or self._member.is_closed):
            try:
                self._member.confirm()
            except PeerError:
                self._is_replaced = True
        return super().is_first and not self._is_replaced

    @override
    def open(self, timeout: timedelta) -> None:
        self._member.timeout = timeout.total_seconds()

    @override
    def report_failure(self, error: BaseException) -> None:
        # If the others may have gone on without it, its loggers must not write their last rows.
        self._is_replaced |= self._member.membership.role == OUT or self._member.has_slept
        self.on_change()
        super().report_failure(error)

    @override
    def close(self) -> None:
        self._member.timeout = max(self._member.timeout, _SET_UP_SECONDS)
        super().close()

    def confirm(self) -> None:
        """Raise a `PeerError` if the others have gone on without this process."""
        self._member.confirm()

    @override
    def write_files(self, write: Callable[[], None]) -> None:
        """Once a process is lost to the others, none of its atomic writes in `write` can take effect."""
        while True:
            first = self.present[0]
            with only_writer(self._member.renew if first == self.rank and self.is_admitted else lambda: None):
                write()
            self.barrier()
            if first in self.present:
                return


def latest_hosts() -> HostsEnd | None:
    """The end of this process's latest run among hosts."""
    return _latest.get(os.getpid())


def exit_if_missed(error: BaseException) -> None:
    """A host is started again until it exits with 0."""
    if isinstance(error, MissedTheEndError):
        log.warning(str(error))
        raise SystemExit(0) from None


def serve_store(host: str, port: int) -> None:
    """Be where a job's hosts meet, and a vote that tells the halves of a split apart. Only a signal ends it."""
    from litflock.strategies.gossip.net.living.wire import Wire

    own = Notice(token=uuid.uuid4().hex[:12], name=_STORE, role=WITNESS)
    member = Member(own, Quorum(nodes={}, least=1, least_to_start=1), LONGEST_SILENCE_SECONDS, 0)
    member.mail.limit = _ANY_SIZE
    member.chores.append(partial(_remember_who_missed_the_end, member, set()))
    Wire(member.mesh, member.silence).listen(_address(host, port))
    print(f"The store listens on port {port}.", flush=True)
    while True:
        signal.pause()


def _remember_who_missed_the_end(store: Member, seen: set[str]) -> None:
    """Each is told once, and its next start is for a new job."""
    missed = set(store.mesh.own.missed)
    for token, each in store.mesh.notices.items():
        if each.view and each.missed and each.view.run not in seen and token != store.token:
            seen.add(each.view.run)
            missed = set(each.missed)
        elif each.role == OUT and each.farewell == MissedTheEndError.__name__ and token not in seen:
            seen.add(token)
            missed.discard(each.name)
    is_running = any(each.view and each.view.run not in seen for each in store.membership.with_role(MEMBER).values())
    store.mesh.announce(missed=[] if is_running else sorted(missed))


def _enter(cluster: Cluster, rank: int, nodes: dict[str, int]) -> Standing:
    from litflock.strategies.gossip.net.living.wire import Wire

    seconds, notes = cluster.timeout.total_seconds(), FinishNotes(Path(cluster.folder).absolute(), cluster.port)
    quorum = Quorum(
        nodes=nodes,
        least=cluster.least_nodes,
        least_to_start=sum(nodes.values()),
        admits=cluster.admits,
        witnesses=[_STORE] * cluster.has_store,
    )
    own = Notice(token=uuid.uuid4().hex[:12], name=f"rank {rank}", order=rank, listens=True)
    member = Member(own, quorum, seconds, _PATIENCE_SECONDS)
    member.title, member.unit, member.timeout, member.mail.limit = f"Rank {rank}", "nodes", _SET_UP_SECONDS, _ANY_SIZE
    wire = Wire(member.mesh, member.silence)
    member.on_close = wire.close
    try:
        _link_up(cluster, rank, len(nodes), member, wire)
        member.has_missed_the_end = notes.exists_for(rank)
        standing = Standing.on(Line(member, max(seconds, _START_SECONDS)))
    except BaseException as error:
        member.close(type(error).__name__)
        exit_if_missed(error)
        raise
    finally:
        notes.remove_for(rank)
    atexit.register(_leave, standing, notes, len(nodes), os.getpid())
    return standing


def _link_up(cluster: Cluster, rank: int, size: int, member: Member, wire: "Wire") -> None:
    from litflock.strategies.gossip.net.living.rpc import place_to_listen
    from litflock.strategies.gossip.net.living.wire import Target

    place = _address(cluster.host, cluster.port)
    # Then torch has the port, for a process group or for torchrun.
    is_taken = not cluster.has_store and (dist.is_initialized() or os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True")
    if rank == 0 and not cluster.has_store:
        port = wire.listen(place_to_listen(_address(cluster.host, 0) if is_taken else place))
        own = _address(cluster.host, port)
    else:
        own = _address(here := _address_towards(cluster.host, cluster.port), wire.listen(_address(here, 0)))
    place = _from_rank_0(own, cluster, rank, size) if is_taken else place
    fixed = {_STORE if cluster.has_store else "rank 0": Target(place)} if own != place else {}
    member.mesh.announce(address=own)

    def dial_the_others() -> None:
        notices, near = member.mesh.notices, member.membership.near
        tokens = [*(token for each in near.values() for token in each.links.values() if token in notices), *near]
        others = [each for each in map(notices.__getitem__, tokens) if each.address and each.name != member.name]
        wire.aim_at({each.name: Target(str(each.address), dials_first=each.order > rank) for each in others} | fixed)

    dial_the_others()
    member.chores.append(dial_the_others)


def _from_rank_0(address: str, cluster: Cluster, rank: int, size: int) -> str:
    if dist.is_initialized():
        return broadcast_value(address)
    patience = timedelta(seconds=_SET_UP_SECONDS)
    store = store_of_this_attempt(dist.TCPStore(cluster.host, cluster.port, timeout=patience), rank, size, patience)
    if rank == 0:
        store.set("address", address)
    return store.get("address").decode()


def _address_towards(host: str, port: int) -> str:
    """This machine's, on the network that leads there. Nothing is sent."""
    try:
        family, *_, target = min(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM))
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    except OSError as error:
        raise UsageError(f"Cannot reach {host}, where the job's hosts meet: {error.strerror}.") from None


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _leave(standing: Standing, notes: FinishNotes, size: int, process: int) -> None:
    if standing.is_closed or process != os.getpid():
        return
    # Python keeps an uncaught error of the script in `last_value`.
    has_finished = standing.has_trained and bool(standing.present) and not hasattr(sys, "last_value")
    if (
        has_finished
        and next(iter(standing.present)) == standing.token
        and not standing.line.member.membership.quorum.witnesses
    ):
        notes.leave_for(rank for rank in range(size) if f"rank {rank}" not in standing.present.values())
    with suppress(PeerError):
        standing.line.settle(has_finished)
    standing.line.close()
