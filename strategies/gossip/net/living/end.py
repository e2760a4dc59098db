"""The channel for a job that goes on without some of its processes. Collectives cover those that are present."""

import logging
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import override

from litflock.common.errors import UsageError
from litflock.common.messages import encode
from litflock.strategies.gossip.errors import PeerError
from litflock.strategies.gossip.net.channel import Channel, Exchange
from litflock.strategies.gossip.net.living.exchanges import Exchanges
from litflock.strategies.gossip.net.living.finish_notes import FinishNotes
from litflock.strategies.gossip.net.living.hosts import Hosts
from litflock.strategies.gossip.net.living.membership import (
    LONGEST_SILENCE_SECONDS,
    START_SECONDS,
    Membership,
    MissedTheEndError,
)
from litflock.strategies.gossip.net.living.torch_store import listens, open_store

#: Every process keeps a link, with its threads, to every other.
MOST_PROCESSES = 64
# Outside a run's steps, one host may be busy for long, as with a download.
_SET_UP_SECONDS = 1800.0

_log = logging.getLogger("litflock")
#: By process, since a forked one must not take its parent's, and by the store's address.
_jobs: dict[tuple[int, str, int], Hosts] = {}


def hosts_at(host: str, port: int, serves: bool, rank: int, size: int, timeout: timedelta, folder: str = ".") -> Hosts:
    """This process's part in the job whose store is at this address. The first call joins or starts the job.

    If the job has finished without this process, it says so and exits with 0. `folder` is the run's.
    """
    if size > MOST_PROCESSES:
        raise UsageError(f"on_failure='continue' and max_staleness take up to {MOST_PROCESSES} processes, not {size}.")
    if (key := (os.getpid(), host, port)) not in _jobs:
        seconds, notes = timeout.total_seconds(), FinishNotes(Path(folder).absolute(), port)
        patience = max(seconds, START_SECONDS)
        try:
            # Rank 0 of a new job may be a moment behind.
            if not serves and notes.exists_for(rank) and not listens(host, port, min(seconds, LONGEST_SILENCE_SECONDS)):
                raise MissedTheEndError
            membership = Membership(open_store(host, port, serves, timedelta(seconds=patience)), rank, size, seconds)
        except MissedTheEndError:
            _log.warning(f"Rank {rank} has nothing to do, because the job finished while it was away.")
            raise SystemExit(0) from None
        finally:
            notes.remove_for(rank)
        connect = partial(open_store, host, port, False, timedelta(seconds=membership.silence))
        _jobs[key] = hosts = Hosts(connect, membership, _SET_UP_SECONDS)
        if serves:
            hosts.on_finish = lambda: notes.leave_for(set(range(size)) - set(hosts.present))
    return _jobs[key]


def latest_hosts() -> Hosts | None:
    """This process's part in the job that it has joined last."""
    return next((hosts for (process, *_), hosts in reversed(_jobs.items()) if process == os.getpid()), None)


class LivingEnd(Channel):
    """The first process is the one that has been in the job longest.

    Args:
        min_nodes: With fewer living nodes, every call raises a `PeerError`.
        on_change: Called when the processes that are present have changed.
    """

    may_lose_processes = True

    def __init__(
        self,
        hosts: Hosts,
        ranks: NDArray[np.int64],
        device: torch.device,
        min_nodes: int,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(hosts.rank, ranks, device)
        self.hosts = hosts
        self._min_nodes = min_nodes
        self._on_change = on_change
        self._exchanges: Exchanges | None = None
        hosts.on_change = self._announce

    @property
    @override
    def present(self) -> list[int]:
        return [self.rank] if self.hosts.is_alone else list(self.hosts.present)

    @property
    @override
    def is_first(self) -> bool:
        return self.hosts.is_first

    @property
    @override
    def is_admitted(self) -> bool:
        return self.hosts.is_admitted

    @property
    @override
    def members(self) -> tuple[int, list[int]]:
        return self.hosts.view, list(self.hosts.switched_to)

    @override
    def open(self, timeout: timedelta) -> None:
        self.hosts.timeout = timeout.total_seconds()

    @override
    def report_failure(self, error: BaseException) -> None:
        """Leave at once, so that the others need not wait for this process to end."""
        # If the others have gone on without it, its loggers must not write their last rows.
        self._on_change()
        self.hosts.close(is_orderly=isinstance(error, PeerError))
        for key in [key for key, hosts in _jobs.items() if hosts is self.hosts]:
            del _jobs[key]

    @override
    def close(self) -> None:
        self.hosts.timeout = max(self.hosts.timeout, _SET_UP_SECONDS)
        if self.rank == 0 and self.hosts.is_admitted and self.hosts in _jobs.values():
            self.hosts.let_others_read()

    @override
    def write_files(self, write: Callable[[], None]) -> None:
        self.hosts.write_files(write)

    def hand_over(self, token: str, parcel: Any) -> None:
        """Only this process calls it, for the one with this token that is about to be let in."""
        self.sent["checkpoint"] += len(message := encode(parcel))
        self.hosts.hand_over(token, message)

    @override
    def begin_graph(self) -> None:
        self._exchanges = Exchanges(self.hosts)

    @override
    def post_in_order(self, sends: Mapping[int, Tensor], staleness: int) -> Callable[[], list[list[Tensor]]]:
        assert self._exchanges is not None
        self._count("exchange", sends)
        return self._exchanges.post_in_order(sends, staleness)

    @override
    def _post(
        self, sends: Mapping[int, Tensor], inboxes: Mapping[int, Tensor], exchange: Exchange | None
    ) -> Callable[[], None]:
        assert self._exchanges is not None and exchange is not None
        return self._exchanges.post_latest(sends, inboxes, exchange)

    @override
    def _swap(self, messages: Mapping[int, Tensor]) -> dict[int, Tensor]:
        return {rank: message for rank, message in self.hosts.collect(messages).items() if len(message)}

    def _announce(self, before: list[int]) -> None:
        present, living = self.present, len(self.nodes_of(self.present))
        lost = " and ".join(self._describe(rank) for rank in before if rank not in present)
        if living < self._min_nodes:
            needed = "all are needed" if self._min_nodes == len(self.ranks) else f"min_nodes is {self._min_nodes}"
            raise PeerError(
                f"Rank {self.rank} ends, because {lost} died or cannot be reached. That leaves {living} of "
                f"{len(self.ranks)} nodes, and {needed}."
            )
        if lost:
            _log.warning(f"Rank {self.rank} goes on with {living} nodes, because {lost} died or cannot be reached.")
        if before == [self.rank] and len(present) > 1 and present[0] != self.rank:
            _log.warning(f"Rank {self.rank} has rejoined the job, which now has {living} nodes.")
        elif back := [rank for rank in present if rank not in before]:
            _log.warning(f"Rank {self.rank} goes on with {living} nodes, because {self._describe(back[0])} is back.")
        self._on_change()
