"""The sums over all processes that a step makes, and the wait for them."""

from typing import Any, Protocol

from torch import Tensor

from litflock.common.events import StrategyEvents
from litflock.strategies.gossip.net.channel import Tag


class Sums(Protocol):
    """The calls of `Channel` that a shared step makes."""

    def add_up(self, tag: Tag, tensor: Tensor) -> Tensor:
        """Sum over the processes, in place, so that all round alike."""

    def all_gather(self, tag: Tag, value: Any) -> list[Any]:
        """The processes' values, in the order of their ranks."""


class AnnouncedSums:
    """Each call is an idle gap. A process waits for a slower one at a step's first sum, however small that is."""

    def __init__(self, sums: Sums, events: StrategyEvents) -> None:
        self._sums = sums
        self._events = events

    def add_up(self, tag: Tag, tensor: Tensor) -> Tensor:
        with self._events.communicating(), self._events.idle("exchange"):
            return self._sums.add_up(tag, tensor)

    def all_gather(self, tag: Tag, value: Any) -> list[Any]:
        with self._events.communicating(), self._events.idle("exchange"):
            return self._sums.all_gather(tag, value)
