"""A Gloo group of two processes. It can break without harm to any other, and no call to it holds the caller."""

import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from litflock.common.errors import UsageError

#: Four whole numbers that say what a message is.
Label = tuple[int, int, int, int]

_FOREVER = timedelta(days=365)
_MESSAGES, _NEVER_SENT = 0, 1


class PairLink:
    """A wait that times out destroys a Gloo group, so each direction has a thread that waits for good.

    Args:
        connect: Makes the group. It blocks until the other process makes it too.
        deliver: Gets each message that arrives, as bytes.
        on_break: Called when the link cannot be made, or ends.
    """

    def __init__(
        self,
        connect: Callable[[], dist.ProcessGroupGloo],
        deliver: Callable[[Label, Tensor], None],
        on_break: Callable[[], None],
    ) -> None:
        self._deliver, self._on_break = deliver, on_break
        self._outbox: SimpleQueue[tuple[Label, Tensor] | None] = SimpleQueue()
        self._group: Any = None
        self._is_closed = False
        self._sender = threading.Thread(target=self._send_all, name="litflock-send", daemon=True)
        self._receiver = threading.Thread(
            target=self._receive_all, args=[connect], name="litflock-receive", daemon=True
        )
        self._receiver.start()

    def send(self, label: Label, payload: Tensor) -> None:
        """`payload` is bytes on the CPU, which the caller must leave alone from now on."""
        self._outbox.put((label, payload))

    def close(self) -> None:
        self._is_closed = True
        self._outbox.put(None)
        if (group := self._group) is not None:
            # Gloo has no other way to end the waits of the two threads.
            with suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], 1 - group.rank(), _NEVER_SENT).wait(
                    timedelta(milliseconds=1)
                )
            self._receiver.join(1)

    def _receive_all(self, connect: Callable[[], dist.ProcessGroupGloo]) -> None:
        with suppress(RuntimeError, UsageError):
            self._group = connect()
            group = self._group
            self._sender.start()
            other, header = 1 - group.rank(), torch.empty(5, dtype=torch.int64, device="cpu")
            while not self._is_closed:
                group.recv([header], other, _MESSAGES).wait(_FOREVER)
                kind, view, number, call, size = header.tolist()
                payload = torch.empty(size, dtype=torch.uint8, device="cpu")
                if size:
                    group.recv([payload], other, _MESSAGES).wait(_FOREVER)
                self._deliver((kind, view, number, call), payload)
        self._outbox.put(None)
        if self._sender.is_alive():
            self._sender.join(1)
        if not self._is_closed:
            self._on_break()

    def _send_all(self) -> None:
        group = self._group
        with suppress(RuntimeError):
            for label, payload in iter(self._outbox.get, None):
                parts = [torch.tensor([*label, len(payload)], device="cpu"), payload][: 1 + bool(len(payload))]
                for work in [group.send([part], 1 - group.rank(), _MESSAGES) for part in parts]:
                    work.wait(_FOREVER)
