"""Runs a clean-up before a signal or the interpreter's exit can end the process."""

import atexit
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class ExitGuard:
    """Calls `clean_up` on SIGTERM and SIGHUP, ahead of the handlers already there, and at exit."""

    def __init__(self, clean_up: Callable[[], None]) -> None:
        self._clean_up = clean_up
        self._pid = os.getpid()
        self._previous: dict[int, Any] = {}
        atexit.register(self._run)

    def watch_signals(self) -> None:
        """Call this after Lightning has set its handlers: its own may block in a collective, so ours goes first."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
            if number not in self._previous and signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self._handle)

    def remove(self) -> None:
        atexit.unregister(self._run)
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, previous)

    def _run(self) -> None:
        if os.getpid() == self._pid:  # and not a forked data-loader worker
            self._clean_up()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._run()
        if callable(previous := self._previous[number]):
            previous(number, frame)
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
