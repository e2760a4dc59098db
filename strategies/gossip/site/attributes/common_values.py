"""Values that all nodes hold in common: large ones until a node writes to one, and some for good."""

import warnings
from collections.abc import Callable
from typing import Any

from litflock.strategies.gossip.site.attributes.copies import Keeps, Snapshot
from litflock.strategies.gossip.site.attributes.watch import Watch

#: Comparing as much takes several milliseconds.
_SLOW_BYTES = 2**25


class Deferred:
    """A large or opaque value, with the others that share memory with it. Raises what pickle raises."""

    def __init__(self, name: str, values: list[Any], keeps: Keeps) -> None:
        self.name = name
        self.values = values
        self._keeps = but_for(values, keeps)
        self._snapshot, self._watch = self._as_they_are()
        if self._watch.cost > _SLOW_BYTES:
            warnings.warn(
                f"`{name}` is large, and gossip compares it after each node's turn to see whether the node wrote to "
                "it. If no node does, mark it with litflock.strategies.shared(). A tensor needs no comparison either.",
                stacklevel=1,
            )

    def has_changed(self) -> bool:
        return bool(self._watch.changed())

    def accept(self) -> None:
        """The change holds for all nodes."""
        self._snapshot, self._watch = self._as_they_are()

    def old_values(self) -> dict[int, Any]:
        """A new copy of each value as it was, by the value's id."""
        return dict(zip(map(id, self.values), self._snapshot.copy(), strict=True))

    def _as_they_are(self) -> tuple[Snapshot, Watch]:
        snapshot = Snapshot(self.values, self._keeps, lazily=True)
        return snapshot, Watch(self.values, self._keeps, copies=snapshot.copies_of_arrays())


class Uncopyable:
    """State that no node can have a copy of. The user is told if it changes."""

    def __init__(self, name: str, reason: str, read: Callable[[], Any], keeps: Keeps) -> None:
        self.name = name
        self.reason = reason
        self.has_changed = False
        self._read = read
        # It may be as large as a data set.
        self._watch = Watch(read(), keeps, last_items=512)

    def warn_of_change(self) -> None:
        if not self.has_changed and (self._read() is not self._watch.value or self._watch.changed()):
            self.has_changed = True
            warnings.warn(
                f"`{self.name}` changes during the run, and all nodes of a process share it, because {self.reason}. "
                "If it is a node's state, keep it in an ordinary attribute of the module. If sharing it is right, "
                "mark it with litflock.strategies.shared().",
                stacklevel=1,
            )


def but_for(values: list[Any], keeps: Keeps) -> Keeps:
    """To look inside values that are kept."""
    own = set(map(id, values))
    return lambda thing: id(thing) not in own and keeps(thing)
