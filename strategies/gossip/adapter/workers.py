"""Errors in forked or spawned workers. The parent raises the error of the worker that ends first."""

import time
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from litflock.strategies.gossip.errors import PeerError
from litflock.strategies.gossip.net.group import watchdog


def run_worker(trainer: Trainer, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, and see to it that the worker at fault ends before those that merely lost it."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        # Lightning calls this hook only in the parent, which has no peers to tell.
        trainer.strategy.on_exception(error)
        if isinstance(error, PeerError):
            _await_sigterm(trainer)
        raise


def _await_sigterm(trainer: Trainer) -> None:
    """The parent sends it once a worker has ended. A stalled worker never ends, so the wait is short."""
    deadline = time.monotonic() + watchdog.GRACE_SECONDS / 2
    while not trainer.received_sigterm and time.monotonic() < deadline:
        time.sleep(watchdog.POLL_SECONDS / 5)
