"""`Peers` for a job that goes on without some of its processes. Collectives cover those that are present."""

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

from litflock.common.errors import UsageError
from litflock.common.messages import decode, encode
from litflock.common.registry import Registry
from litflock.strategies.gossip.errors import PeerError
from litflock.strategies.gossip.net.group.end import Peers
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


def raw_bytes(tensor: Tensor) -> Tensor:
    """A copy on the CPU, which a link's thread may keep for as long as it needs."""
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return pinned.copy_(tensor).view(-1).view(torch.uint8)


def like(tensor: Tensor, payload: Tensor) -> Tensor:
    return payload.view(tensor.dtype).view(tensor.shape).to(tensor.device)


class LivingPeers(Peers):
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
        self.hosts, self._min_nodes, self._on_change = hosts, min_nodes, on_change
        hosts.on_change = self._announce

    @property
    def is_first(self) -> bool:
        return self.hosts.is_first

    @property
    def living(self) -> list[int]:
        return self.nodes_of(list(self.hosts.present))

    def open(self, timeout: timedelta) -> None:
        self.hosts.timeout = timeout.total_seconds()

    def report_failure(self, error: BaseException) -> None:
        """Leave at once, so that the others need not wait for this process to end."""
        # If the others have gone on without it, its loggers must not write their last rows.
        self._on_change()
        self.hosts.close(is_orderly=isinstance(error, PeerError))
        for key in [key for key, hosts in _jobs.items() if hosts is self.hosts]:
            del _jobs[key]

    def close(self) -> None:
        self.hosts.timeout = max(self.hosts.timeout, _SET_UP_SECONDS)
        if self.rank == 0 and self.hosts.is_admitted and self.hosts in _jobs.values():
            self.hosts.let_others_read()

    def add_up(self, tensor: Tensor) -> Tensor:
        parts = self._exchange(raw_bytes(tensor))
        # In one order on every process, so that all round alike.
        total = like(tensor, parts.pop(min(parts))).clone()
        for rank in sorted(parts):
            total += like(tensor, parts[rank])
        return tensor.copy_(total)

    def copy_from_first(self, tensor: Tensor) -> Tensor:
        payload = self._from_first(lambda: raw_bytes(tensor))
        return tensor if payload is None else tensor.copy_(like(tensor, payload))

    def barrier(self) -> None:
        self.hosts.collect({})

    def broadcast(self, value: Any, source: int = 0) -> Any:
        if source != 0:
            parts = self._exchange(encode(value if source == self.rank else None))
            if source not in parts:
                raise PeerError(f"Rank {source} has nothing to broadcast, because it is not in the job.")
            return decode(parts[source], self.device)
        payload = self._from_first(lambda: encode(value))
        return value if payload is None else decode(payload, self.device)

    def all_gather(self, value: Any) -> list[Any]:
        parts = self._exchange(encode(value))
        return [value if rank == self.rank else decode(parts[rank], self.device) for rank in sorted(parts)]

    def deliver(self, values: Mapping[int, Any]) -> dict[int, Any]:
        parts = self.hosts.collect({rank: encode(value) for rank, value in values.items() if rank != self.rank})
        own = {self.rank: values[self.rank]} if self.rank in values else {}
        return own | {sender: decode(message, self.device) for sender, message in parts.items() if len(message)}

    def gather(self, value: Any) -> list[Any]:
        while True:
            first = next(iter(self.hosts.present))
            parts = self.deliver({first: value})
            if first in self.hosts.present:
                return list(parts.values())

    def stacked(self, tensor: Tensor) -> Tensor:
        """Every present process's tensor, along a new first dimension."""
        return torch.stack(
            [like(tensor, part) for _, part in sorted(self._exchange(raw_bytes(tensor.detach())).items())]
        )

    def reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        """`operation` is a `ReduceOp` or its name. None means the sum."""
        name = str(operation or "sum").lower().rpartition(".")[2]
        reductions: dict[str, Any] = {
            "sum": torch.sum,
            "avg": torch.mean,
            "mean": torch.mean,
            "max": torch.amax,
            "min": torch.amin,
        }
        parts = self.stacked(tensor)
        is_mean = name in ("avg", "mean")
        return Registry("reduce_op", reductions)[name](parts.double() if is_mean else parts, 0).to(tensor.dtype)

    def _exchange(self, payload: Tensor) -> dict[int, Tensor]:
        return {self.rank: payload, **self.hosts.collect(dict.fromkeys(self.hosts.present, payload))}

    def _from_first(self, own: Callable[[], Tensor]) -> Tensor | None:
        """None on the first process itself. If that is lost meanwhile, the next one sends."""
        while True:
            first = next(iter(self.hosts.present))
            parts = self.hosts.collect(dict.fromkeys(self.hosts.present, own()) if first == self.rank else {})
            if first in self.hosts.present:
                return parts.get(first)

    def _announce(self, before: list[int]) -> None:
        present, living = list(self.hosts.present), len(self.living)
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
