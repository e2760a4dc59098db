"""Traffic between cards. The host never waits for it, so the watchdog follows it and aborts it if a peer is lost."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from litflock.strategies.gossip.errors import PeerError

_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_PROBE_TAG = 1
_POLL_SECONDS = 0.001

_lasting_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def uses_nccl(device: torch.device) -> bool:
    return device.type == "cuda" and "cuda:nccl" in dist.get_backend_config()


def new_gloo_group(timeout: timedelta | None = None) -> Any:
    try:
        return dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        raise PeerError(
            "The processes cannot connect over Gloo, which gossip uses beside NCCL. If all of them are running, set "
            "GLOO_SOCKET_IFNAME on each host to the network interface that reaches the others."
        ) from error


def lasting_gloo_group() -> Any:
    """The group for the times before and after a run. It lasts as long as the default group."""
    world = dist.group.WORLD
    if world not in _lasting_groups:
        _lasting_groups[world] = new_gloo_group()
    return _lasting_groups[world]


class NcclTraffic:
    """An NCCL group, and those of its operations that the card has not finished.

    NCCL's `wait` only orders the card's streams. If a peer dies, the card waits for ever, and so does the host at its
    next read of a value, wherever that is. No signal handler runs there. Only an abort by another thread frees it.
    """

    def __init__(self, device: torch.device, host_group: dist.ProcessGroup, timeout: timedelta) -> None:
        self._device, self._host_group = device, host_group
        self.group = _group_that_never_ends_the_process(timeout)
        self._unfinished: deque[Callable[[], bool]] = deque()
        self._last_progress = 0.0
        self._queue_lock, self._abort_lock = threading.Lock(), threading.Lock()
        #: From then on, what the card has received is not to be trusted.
        self.is_aborted = False
        # Sends between some of the ranks are undefined as a group's first operation.
        dist.all_reduce(torch.zeros(1, device=device), group=self.group)

    def follow(self, is_finished: Callable[[], bool]) -> None:
        with self._queue_lock:
            self._drop_finished()
            if not self._unfinished:
                self._last_progress = time.monotonic()
            self._unfinished.append(is_finished)

    def follow_stream(self) -> None:
        """Follow all that the current stream has been given so far."""
        self.follow(torch.cuda.current_stream(self._device).record_event().query)

    def waiting_since(self) -> float | None:
        """When the card was last seen to finish an operation. None if it has finished them all."""
        with self._queue_lock:
            self._drop_finished()
            return self._last_progress if self._unfinished else None

    def finish(self) -> None:
        """Wait for the card by polling, so that signal handlers can run."""
        while not self.is_aborted and self.waiting_since() is not None:
            time.sleep(_POLL_SECONDS)

    def has_lost_a_peer(self) -> bool:
        """NCCL does not notice a dead process on its own host, but Gloo refuses to send on a closed connection."""
        group = self._host_group
        try:
            for rank in set(range(group.size())) - {group.rank()}:
                group.send([torch.zeros(1, device="cpu")], rank, _PROBE_TAG)
        except RuntimeError:
            return True
        return False

    def abort(self) -> None:
        """Any thread may call it, and more than once."""
        with self._abort_lock:
            if not self.is_aborted:
                self.is_aborted = True
                self.group.abort()

    def _drop_finished(self) -> None:
        while self._unfinished and self._unfinished[0]():
            self._unfinished.popleft()
            self._last_progress = time.monotonic()


def _group_that_never_ends_the_process(timeout: timedelta) -> dist.ProcessGroup:
    """By default an NCCL error kills the process, with no clean-up. A group reads the setting as it is made."""
    before = os.environ.get(_ERROR_HANDLING)
    os.environ[_ERROR_HANDLING] = "0"
    try:
        return dist.new_group(timeout=timeout)  # type: ignore[return-value]
    finally:
        if before is None:
            del os.environ[_ERROR_HANDLING]
        else:
            os.environ[_ERROR_HANDLING] = before
