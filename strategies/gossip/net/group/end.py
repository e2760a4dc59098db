"""All traffic between the processes of a gossip run, with a time limit and a named culprit."""

import socket
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from litflock.common.messages import all_gather_values, broadcast_value, decode, encode
from litflock.strategies.gossip.errors import DivergedError, PeerError
from litflock.strategies.gossip.net.group.nccl import NcclTraffic, lasting_gloo_group, new_gloo_group, uses_nccl
from litflock.strategies.gossip.net.group.watchdog import GRACE_SECONDS, Watchdog

_NODES_NAMED = 8


class Peers:
    """The processes of one job. With a single process every call is local, and no process group is needed.

    Under NCCL, calls on the card's tensors do not hold the host. Values, barriers and the host's tensors go over Gloo.
    """

    may_lose_processes = False

    def __init__(self, rank: int, ranks: NDArray[np.int64], device: torch.device) -> None:
        self.rank, self.device = rank, device
        #: The rank that holds each node.
        self.ranks = ranks
        self.size = int(ranks.max()) + 1
        #: While open: the group for all that lies in the host's memory, and under NCCL the traffic between cards.
        self._group: Any = None
        self._nccl: NcclTraffic | None = None
        self._watchdog: Watchdog | None = None

    @property
    def held(self) -> list[int]:
        """The nodes of this process, in the order of their rows."""
        return self.nodes_of([self.rank])

    def nodes_of(self, ranks: list[int]) -> list[int]:
        return np.flatnonzero(np.isin(self.ranks, ranks)).tolist()

    @property
    def is_first(self) -> bool:
        """Whether this process speaks for the job: it writes the checkpoints, and `gather` ends here."""
        return self.rank == 0

    def open(self, timeout: timedelta) -> None:
        """Start enforcing `timeout`. It gets a group of its own, so that a slow start-up does not count."""
        if self.size == 1:
            return
        hosts, tokens = zip(*self.all_gather((socket.gethostname(), uuid.uuid4().hex)), strict=True)
        if self._uses_nccl:
            self._group = new_gloo_group(timeout)
            # The watchdog has to come before NCCL's own time limit.
            self._nccl = NcclTraffic(self.device, self._group, timeout + timedelta(seconds=2 * GRACE_SECONDS))
        else:
            self._group = dist.new_group(timeout=timeout)
        store = dist.PrefixStore(tokens[0], self._group.get_group_store())
        names = [self._describe(rank, f"on {host}, ") for rank, host in enumerate(hosts)]
        self._watchdog = Watchdog(store, self.rank, names, timeout.total_seconds(), self._nccl)
        self._watchdog.start()

    def report_failure(self, error: BaseException) -> None:
        if self._watchdog and not isinstance(error, PeerError):
            # An error's text may quote a record or a path, so it stays here.
            details = f": {error}".rstrip(".") if isinstance(error, DivergedError) else ", which its own log explains"
            self._watchdog.report_failure(f"{type(error).__name__}{details}")

    def close(self) -> None:
        """Under NCCL this raises a `PeerError` if the last messages never arrive, unless the job has failed already."""
        if (watchdog := self._watchdog) is None:
            return
        try:
            if self._nccl is not None:
                self._close_nccl(self._nccl, watchdog)
        finally:
            watchdog.stop()
            dist.destroy_process_group(self._group)
            self._watchdog = self._group = self._nccl = None

    def post(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Callable[[], None]:
        """Start one message to and from each given rank. Returns the call after which they may be used."""
        tensors = [*sends.values(), *receives.values()]
        if all(tensor.is_cpu for tensor in tensors):
            return self._post_from_host(sends, receives)
        if self._uses_nccl:
            return self._post_from_card(sends, receives)
        # Gloo sends and receives only the host's memory.
        inboxes = {rank: torch.empty_like(tensor, device="cpu") for rank, tensor in receives.items()}
        delivered = self._post_from_host({rank: tensor.cpu() for rank, tensor in sends.items()}, inboxes)

        def wait() -> None:
            delivered()
            for rank, inbox in inboxes.items():
                receives[rank].copy_(inbox, non_blocking=self.device.type == "cuda")

        return wait

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sum over the processes, in place."""
        self._on_tensor(dist.all_reduce, tensor)
        return tensor

    def copy_from_first(self, tensor: Tensor) -> Tensor:
        """Overwrite `tensor` with rank 0's."""
        if self.size > 1:
            packed = tensor.contiguous()
            self._on_tensor(dist.broadcast, packed.view(-1).view(torch.uint8), 0)
            tensor.copy_(packed)
        return tensor

    def barrier(self) -> None:
        """Hold the host until every process has come here. A sum on the card would hold only its stream."""
        self.add_up(torch.zeros(1, device="cpu"))

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """Here and below, a value is tensors and plain values, as `common.messages` takes them."""
        if self.size == 1:
            return value
        with self._waiting(None):
            return broadcast_value(value, source, self._host_group(), self.device)

    def all_gather(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        with self._waiting(None):
            return all_gather_values(value, self._host_group(), self.device)

    def deliver(self, values: Mapping[int, Any]) -> dict[int, Any]:
        """Send each value to its rank alone. Returns what has come here, by sender. Every process must call it."""
        sends = {rank: encode(value) for rank, value in values.items() if rank != self.rank}
        sizes = self.all_gather({rank: len(message) for rank, message in sends.items()})
        inboxes = {
            sender: torch.empty(by_receiver[self.rank], dtype=torch.uint8, device="cpu")
            for sender, by_receiver in enumerate(sizes)
            if self.rank in by_receiver
        }
        self._post_from_host(sends, inboxes)()
        own = {self.rank: values[self.rank]} if self.rank in values else {}
        return own | {sender: decode(message, self.device) for sender, message in inboxes.items()}

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0, and an empty list elsewhere."""
        return [each for _, each in sorted(self.deliver({0: value}).items())]

    def by_node(self, values: list[Any], otherwise: Sequence[Any] = ()) -> list[Any]:
        """From one value per node held to one per node of the job. A node that is away gets `otherwise`'s, or None."""
        merged = dict(enumerate(otherwise))
        for part in self.all_gather(dict(zip(self.held, values, strict=True))):
            merged.update(part)
        return [merged.get(node) for node in range(len(self.ranks))]

    def guarded(self, collective: Callable[..., Any], *args: Any) -> Any:
        """Call a collective on the device's tensors that takes `group`, under the time limit."""
        with self._waiting(None):
            if self._nccl is None:
                return collective(*args, group=self._group)
            result = collective(*args, group=self._nccl.group)
            self._nccl.follow_stream()
            return result

    @cached_property
    def _uses_nccl(self) -> bool:
        return self.size > 1 and uses_nccl(self.device)

    def _host_group(self) -> Any:
        return lasting_gloo_group() if self._group is None and self._uses_nccl else self._group

    def _on_host(self, collective: Callable[..., Any], *args: Any) -> None:
        if self.size > 1:
            with self._waiting(None):
                collective(*args, group=self._host_group())

    def _on_tensor(self, collective: Callable[..., Any], tensor: Tensor, *args: Any) -> None:
        if tensor.is_cpu:
            self._on_host(collective, tensor, *args)
        elif self.size > 1:
            self.guarded(collective, tensor, *args)

    def _post_from_host(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Callable[[], None]:
        pending = []
        for call, tensors in (dist.irecv, receives), (dist.isend, sends):
            for rank, tensor in tensors.items():
                with self._waiting(rank):
                    pending.append((rank, tensor, call(tensor, rank, self._host_group())))

        def wait() -> None:
            while pending:
                rank, _, work = pending.pop(0)
                with self._waiting(rank):
                    work.wait()  # type: ignore[union-attr]

        return wait

    def _post_from_card(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Callable[[], None]:
        nccl = self._nccl
        assert nccl is not None
        with self._waiting(None):
            # NCCL deadlocks unless sends and receives are posted as one batch.
            batch = [dist.P2POp(dist.irecv, tensor, rank, nccl.group) for rank, tensor in receives.items()]
            batch += [dist.P2POp(dist.isend, tensor, rank, nccl.group) for rank, tensor in sends.items()]
            works = dist.batch_isend_irecv(batch)
            for work in works:
                nccl.follow(work.is_completed)

        def wait() -> None:
            with self._waiting(None):
                for work in works:
                    work.wait()
                # A work that has failed calls itself complete, though the stream still waits for it.
                nccl.follow_stream()
            batch.clear()

        return wait

    def _close_nccl(self, nccl: NcclTraffic, watchdog: Watchdog) -> None:
        try:
            if not watchdog.is_alarmed:
                with self._waiting(None):
                    nccl.finish()
                self.barrier()
        finally:
            # Destroying a group waits for its operations and for the other ranks. Aborting it does not.
            if watchdog.is_alarmed:
                nccl.abort()
        with self._waiting(None) if not nccl.is_aborted else nullcontext():
            dist.destroy_process_group(nccl.group)

    @contextmanager
    def _waiting(self, rank: int | None) -> Iterator[None]:
        watchdog = self._watchdog
        if watchdog is None:
            yield
            return
        watchdog.waiting_since = time.monotonic()
        try:
            self._refuse_aborted()
            yield
            self._refuse_aborted()
        except RuntimeError as error:
            if _is_own_fault(error):
                raise
            verdict = watchdog.diagnose(rank)
            if self._nccl is not None:
                self._nccl.abort()
                # At exit, Lightning would destroy the default group, and wait there for the lost rank.
                dist.group.WORLD.abort()  # type: ignore[union-attr]
            raise PeerError(f"Rank {self.rank} ends, because {verdict}.") from error
        finally:
            watchdog.waiting_since = None

    def _refuse_aborted(self) -> None:
        if self._nccl is not None and self._nccl.is_aborted:
            raise RuntimeError("The NCCL group was aborted.")

    def _describe(self, rank: int, host: str = "") -> str:
        nodes = np.flatnonzero(self.ranks == rank)
        listed = ", ".join(map(str, nodes[:_NODES_NAMED])) + (", ..." if len(nodes) > _NODES_NAMED else "")
        return f"rank {rank} ({host}node{'s' if len(nodes) > 1 else ''} {listed})"


def _is_own_fault(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError) or "DefaultCPUAllocator" in str(error)
