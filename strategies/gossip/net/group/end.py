"""The channel over a process group, with a time limit and a named culprit."""

import socket
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import override

from litflock.strategies.gossip.errors import DivergedError, PeerError
from litflock.strategies.gossip.net.channel import Channel, Exchange, Tag
from litflock.strategies.gossip.net.group.nccl import NcclTraffic, lasting_gloo_group, new_gloo_group, uses_nccl
from litflock.strategies.gossip.net.group.watchdog import GRACE_SECONDS, Watchdog

# Gloo's tags. They keep a swap apart from a rule's messages that are still under way.
_POSTS, _SWAPS = 0, 2


class GroupEnd(Channel):
    """Under NCCL, calls on the card's tensors do not hold the host. Values and the host's tensors go over Gloo."""

    def __init__(self, rank: int, ranks: NDArray[np.int64], device: torch.device) -> None:
        super().__init__(rank, ranks, device)
        self._uses_nccl = uses_nccl(device)
        #: While open: the group for all that lies in the host's memory, and under NCCL the traffic between cards.
        self._group: Any = None
        self._nccl: NcclTraffic | None = None
        self._watchdog: Watchdog | None = None

    @override
    def open(self, timeout: timedelta) -> None:
        hosts, tokens = zip(*self.all_gather("setup", (socket.gethostname(), uuid.uuid4().hex)), strict=True)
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

    @override
    def report_failure(self, error: BaseException) -> None:
        if self._watchdog and not isinstance(error, PeerError):
            # An error's text may quote a record or a path, so it stays here.
            details = f": {error}".rstrip(".") if isinstance(error, DivergedError) else ", which its own log explains"
            self._watchdog.report_failure(f"{type(error).__name__}{details}")

    @override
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

    @override
    def add_up(self, tag: Tag, tensor: Tensor) -> Tensor:
        self.sent[tag] += 2 * (self.size - 1) * tensor.nbytes // self.size
        self._in_place(dist.all_reduce, tensor)
        return tensor

    @override
    def copy_from_first(self, tag: Tag, tensor: Tensor) -> Tensor:
        packed = tensor.contiguous()
        self.sent[tag] += (self.size - 1) * tensor.nbytes * self.is_first
        self._in_place(dist.broadcast, packed.view(-1).view(torch.uint8), 0)
        return tensor.copy_(packed)

    @override
    def _swap(self, messages: Mapping[int, Tensor]) -> dict[int, Tensor]:
        others = [rank for rank in self.present if rank != self.rank]
        lengths = {
            rank: torch.tensor([len(messages[rank]) if rank in messages else -1], device="cpu") for rank in others
        }
        coming = {rank: torch.empty_like(length) for rank, length in lengths.items()}
        self._post_from_host(lengths, coming, _SWAPS)()
        inboxes = {rank: torch.empty(int(n), dtype=torch.uint8, device="cpu") for rank, n in coming.items() if n >= 0}
        self._post_from_host(_not_empty(messages), _not_empty(inboxes), _SWAPS)()
        return inboxes

    @override
    def _post(
        self, sends: Mapping[int, Tensor], inboxes: Mapping[int, Tensor], exchange: Exchange | None
    ) -> Callable[[], None]:
        tensors = [*sends.values(), *inboxes.values()]
        if all(tensor.is_cpu for tensor in tensors):
            return self._post_from_host(sends, inboxes)
        if self._uses_nccl:
            return self._post_from_card(sends, inboxes)
        # Gloo sends and inboxes only the host's memory.
        on_host = {rank: torch.empty_like(tensor, device="cpu") for rank, tensor in inboxes.items()}
        delivered = self._post_from_host({rank: tensor.cpu() for rank, tensor in sends.items()}, on_host)

        def wait() -> None:
            delivered()
            for rank, message in on_host.items():
                inboxes[rank].copy_(message, non_blocking=self.device.type == "cuda")

        return wait

    def _in_place(self, collective: Callable[..., Any], tensor: Tensor, *args: Any) -> None:
        with self._waiting(None):
            if tensor.is_cpu:
                collective(tensor, *args, group=self._host_group())
            elif self._nccl is None:
                collective(tensor, *args, group=self._group)
            else:
                collective(tensor, *args, group=self._nccl.group)
                self._nccl.follow_stream()

    def _host_group(self) -> Any:
        return lasting_gloo_group() if self._group is None and self._uses_nccl else self._group

    def _post_from_host(
        self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor], tag: int = _POSTS
    ) -> Callable[[], None]:
        pending = []
        for call, tensors in (dist.irecv, receives), (dist.isend, sends):
            for rank, tensor in tensors.items():
                with self._waiting(rank):
                    pending.append((rank, tensor, call(tensor, rank, self._host_group(), tag)))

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
        watchdog.waiting_since = began = time.monotonic()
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
            self.seconds_waited += time.monotonic() - began

    def _refuse_aborted(self) -> None:
        if self._nccl is not None and self._nccl.is_aborted:
            raise RuntimeError("The NCCL group was aborted.")


def _not_empty(messages: Mapping[int, Tensor]) -> dict[int, Tensor]:
    return {rank: message for rank, message in messages.items() if len(message)}


def _is_own_fault(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError) or "DefaultCPUAllocator" in str(error)
