"""Which process writes a run's files. In a job that outlives its hosts, that changes when the first is lost."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning.pytorch import Callback, Trainer
from typing_extensions import override

from litflock.common.atomic import only_writer
from litflock.strategies.gossip.net.living.hosts import HostsEnd, latest_hosts


class Writer(Callback):
    """`begin` is called once in the job, after its first step, and is told whether that was the run's first."""

    def __init__(self, begin: Callable[[bool], None] = lambda _: None, *, may_change: bool = False) -> None:
        self._begin, self._may_change = begin, may_change
        self._hosts: HostsEnd | None = None
        self._first_step: int | None = None
        self._has_begun = False
        #: Whether this host found the job running.
        self.has_rejoined = False
        #: Whether another host has been writing the files, by the time that this one does.
        self.takes_over = False

    def write(self, trainer: Trainer, write: Callable[[], None]) -> None:
        """Every rank calls it, and one writes. If that one is lost before it is done, the next writes."""

        def write_if_first() -> None:
            if trainer.is_global_zero:
                write()

        if self._hosts:
            self._hosts.write_files(write_if_first)
        else:
            write_if_first()

    def confirmed(self) -> AbstractContextManager[None]:
        """For a write that the other ranks take no part in."""
        return only_writer(self._hosts.confirm) if self._hosts else nullcontext()

    @override
    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._may_change and (hosts := latest_hosts()):
            self._hosts, self.has_rejoined = hosts, not hosts.is_admitted
            self.takes_over = self.has_rejoined or hosts.rank > 0

    @override
    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._first_step is None:
            self._first_step = trainer.global_step

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not (self._has_begun or self.has_rejoined):
            self._has_begun = True
            self.write(trainer, lambda: self._begin(self._first_step == 0))
