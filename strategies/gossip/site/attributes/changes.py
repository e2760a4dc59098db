"""What has changed in one node's table since some moment, and how the same change is made for other nodes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from litflock.strategies.gossip.site.attributes.copies import PRIMITIVES, Keeps, contents, copy_of
from litflock.strategies.gossip.site.attributes.sharing import entries_in
from litflock.strategies.gossip.site.attributes.tables import Entries, Table
from litflock.strategies.gossip.site.attributes.watch import Watch

#: The keys that have changed, each with the ids of what was written to inside its value. None if it was assigned.
Changes = dict[Any, set[int] | None]


class Mark:
    """A table as it was when it held `entries`."""

    def __init__(self, table: Table, entries: Entries, keeps: Keeps) -> None:
        self._table = table
        self._keeps = keeps
        self._watches: dict[Any, Watch] = {}
        self.entries: Entries = {}
        self.move_to(entries)

    def move_to(self, entries: Entries) -> None:
        self.entries = dict(entries)
        # A metric's reset assigns its states anew, so nothing inside them needs a watch.
        if self._table.is_reset is None:
            mutable = (key for key, value in entries.items() if type(value) not in PRIMITIVES)
            self._watches = {key: self._watch(key) for key in mutable if not self._keeps(entries[key])}

    def forget(self, is_stale: Callable[[Any], Any]) -> None:
        """Such values count as assigned since."""
        self.drop([key for key, value in self.entries.items() if is_stale(value)])

    def drop(self, keys: Iterable[Any]) -> None:
        for key in keys:
            self.entries.pop(key, None)
            self._watches.pop(key, None)

    def changes(self, with_updates: bool = False) -> Changes:
        """A metric has changed only if it was reset, unless `with_updates`."""
        own = self._table.own()
        changes: Changes = dict.fromkeys(_assigned(self.entries, own))
        if self._table.is_reset is not None:
            return dict.fromkeys(own) if changes and (with_updates or self._table.is_reset()) else {}
        for key, watch in self._watches.items():
            if key not in changes and (written := watch.changed()):
                changes[key] = set(map(id, written))
        return changes

    def carry(self, changes: Changes, targets: Sequence[Entries]) -> None:
        """Make the same changes in `targets`. Of a dict or an object, only the entries that changed are touched."""
        own = self._table.own()
        whole = [key for key, written in changes.items() if written is None or entries_in(own[key]) is None]
        self._assign(own, whole, targets)
        for key, written in changes.items():
            if written and key not in whole:
                self._carry_inside(own, key, self._watches[key], written, targets, set())

    def _watch(self, key: Any) -> Watch:
        watch = self._watches.get(key)
        if watch is None or watch.value is not self.entries[key]:
            return Watch(self.entries[key], self._keeps)
        watch.accept()
        return watch

    def _carry_inside(
        self, source: Entries, key: Any, watch: Watch, written: set[int], targets: Sequence[Entries], seen: set[int]
    ) -> None:
        value = source[key]
        if id(value) in seen or not any(id(thing) in written for thing, _ in contents(value, self._keeps)):
            return
        if (entries := entries_in(value)) is None:
            self._assign(source, [key], targets)
            return
        seen.add(id(value))
        alike: list[Any] = [entries_in(each[key]) for each in targets if type(each.get(key)) is type(value)]
        assigned = dict.fromkeys(_assigned(watch.before(value), entries))
        self._assign(entries, list(assigned), alike)
        for name in [name for name, item in entries.items() if name not in assigned and type(item) not in PRIMITIVES]:
            self._carry_inside(entries, name, watch, written, alike, seen)
        self._assign(source, [key], [each for each in targets if type(each.get(key)) is not type(value)])

    def _assign(self, source: Mapping[Any, Any], keys: Sequence[Any], targets: Sequence[Entries]) -> None:
        values = {key: source[key] for key in keys if key in source}
        # A scheduler sets numbers and lists of them at every step, so those are spared the general copy.
        flat = {key: value for key, value in values.items() if _is_flat(value)}
        others = {key: value for key, value in values.items() if key not in flat}
        for target in targets:
            for key in keys:
                if key in flat:
                    target[key] = list(flat[key]) if type(flat[key]) is list else flat[key]
                elif key not in others:
                    target.pop(key, None)
            if others:
                target.update(zip(others, copy_of(list(others.values()), self._keeps), strict=True))


def _assigned(old: Entries, new: Entries) -> list[Any]:
    """The keys that hold another object, or that only one side has."""
    return [key for key, value in new.items() if old.get(key, old) is not value] + [k for k in old if k not in new]


def _is_flat(value: Any) -> bool:
    return type(value) in PRIMITIVES or (type(value) is list and PRIMITIVES.issuperset(map(type, value)))
