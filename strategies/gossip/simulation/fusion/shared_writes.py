"""A step that writes to shared state must not wait for other nodes, whose steps would overwrite what it wrote."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import is_not
from typing import Any

import numpy as np
from torch import Tensor

from litflock.strategies.gossip.execution.errors import NotFusable
from litflock.strategies.gossip.simulation.fusion.shared_variables import Scope
from litflock.strategies.gossip.site.attributes.arrays import copies_of
from litflock.strategies.gossip.site.attributes.copies import PRIMITIVES, Keeps
from litflock.strategies.gossip.site.attributes.sharing import entries_in, is_marked, kind_of
from litflock.strategies.gossip.site.attributes.watch import Watch

#: A recorder grows without end, so only this much of a container's end is compared.
_LAST_ITEMS = 512
#: Comparing more, twice a turn, would take longer than fusing saves.
_MAX_COST_BYTES = 2**22

#: How to read a place, how to write to it, and what it held.
_Write = tuple[Callable[[], Any], Callable[[Any], Any], Any]


class SharedWrites:
    """Watches the variables in `scopes`, and all that they hold. `keeps` tells what is each node's own."""

    def __init__(self, scopes: Sequence[Scope], keeps: Keeps, insists: bool) -> None:
        self._keeps = keeps
        self._insists = insists
        self._values: dict[Scope, list[Any]] = {scope: [None] * len(scope.names) for scope in scopes}
        self._watches: dict[tuple[Scope, str], Watch] = {}

    def accept(self) -> None:
        """A node's step is about to run. Raises `NotFusable` for a value that is too large to watch."""
        for watch in self._watches.values():
            watch.accept()
        for scope, name, _ in list(self._assigned()):
            value = scope.read(name)
            self._watch(scope, name, value)
            self._values[scope][scope.names.index(name)] = value

    def written(self) -> str | None:
        """The name of a variable that has changed since."""
        in_place = (name for (_, name), watch in self._watches.items() if watch.changed())
        return next((name for _, name, _ in self._assigned()), None) or next(in_place, None)

    def overwritten(self) -> list[_Write]:
        """The places that have lost their value since."""
        writes = [(partial(s.read, name), partial(s.write, name), old) for s, name, old in self._assigned()]
        return writes + [
            write
            for watch in self._watches.values()
            for thing in watch.changed()
            for write in _overwritten_in(thing, watch.before(thing))
        ]

    def _assigned(self) -> Iterator[tuple[Scope, str, Any]]:
        for scope, values in self._values.items():
            if any(map(is_not, map(scope.read, scope.names), values)):
                pairs = zip(scope.names, values, strict=True)
                yield from ((scope, name, old) for name, old in pairs if scope.read(name) is not old)

    def _watch(self, scope: Scope, name: str, value: Any) -> None:
        self._watches.pop((scope, name), None)
        # A user who marks a recorder and asks for fusion has chosen that the nodes write to it in any order.
        if type(value) in PRIMITIVES or (self._insists and is_marked(value)):
            return
        is_trusted = self._insists or is_marked(value)

        def skips(thing: Any) -> bool:
            is_large = isinstance(thing, np.ndarray) and thing.nbytes > _MAX_COST_BYTES
            return self._keeps(thing) or (is_trusted and is_large)

        watch = Watch(value, skips, kind=partial(kind_of, heeds_marks=False), last_items=_LAST_ITEMS)
        if 0 < watch.cost <= _MAX_COST_BYTES:
            self._watches[scope, name] = watch
        elif watch.cost and not is_trusted:
            raise NotFusable(
                f"the step uses `{name}`, which is too large to check for writes (mark it with shared() if it has none)"
            )


@contextmanager
def undone(writes: Sequence[_Write]) -> Iterator[None]:
    """For the steps that were waiting when another wrote: inside, they find the values that they left."""
    latest = [read() for read, _, _ in writes]
    for _, write, old in writes:
        write(old)
    try:
        yield
    finally:
        for (_, write, _), value in zip(writes, latest, strict=True):
            write(value)


def _overwritten_in(thing: Any, before: Any) -> Iterator[_Write]:
    if isinstance(thing, Tensor | np.ndarray):
        memory = thing.data if isinstance(thing, Tensor) else thing
        if thing.shape == before.shape:
            yield lambda: copies_of([memory])[0], partial(memory.__setitem__, ...), before
    elif isinstance(thing, list) and len(thing) == len(before):
        yield thing.copy, partial(thing.__setitem__, slice(None)), before
    elif (entries := entries_in(thing)) is not None:
        for key, old in before.items():
            if entries.get(key, old) is not old:
                yield partial(entries.get, key), partial(entries.__setitem__, key), old
