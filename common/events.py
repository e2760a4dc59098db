"""A strategy tells callbacks when it communicates and when its rank has nothing to do."""

from collections.abc import Iterator
from contextlib import contextmanager


class StrategyListener:
    """Override the events of interest, and add the object to `strategy.events.listeners`."""

    def on_communication_start(self) -> None:
        """Messages are about to be packed, sent, awaited or mixed."""

    def on_communication_end(self) -> None:
        """The strategy is back to computing."""

    def on_idle_start(self, gap: str) -> None:
        """The rank has posted its messages and will now wait. `gap` names this place in the step."""

    def on_idle_end(self, gap: str) -> None:
        """The wait is over."""


class StrategyEvents:
    """The `events` attribute of litflock's strategies. Idle gaps lie inside communication. Listeners see no nesting."""

    def __init__(self) -> None:
        self.listeners: list[StrategyListener] = []
        self._is_communicating = False

    @contextmanager
    def communicating(self) -> Iterator[None]:
        if self._is_communicating:
            yield
            return
        for listener in self.listeners:
            listener.on_communication_start()
        self._is_communicating = True
        try:
            yield
        finally:
            self._is_communicating = False
            for listener in self.listeners:
                listener.on_communication_end()

    @contextmanager
    def idle(self, gap: str) -> Iterator[None]:
        for listener in self.listeners:
            listener.on_idle_start(gap)
        try:
            yield
        finally:
            for listener in self.listeners:
                listener.on_idle_end(gap)
