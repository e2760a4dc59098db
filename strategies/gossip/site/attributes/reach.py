"""Finds all that a module can reach, and decides how each thing is kept apart for the nodes."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import networkx as nx

from litflock.strategies.gossip.site.attributes.arrays import overlapping, size_in_bytes
from litflock.strategies.gossip.site.attributes.common_values import Deferred, Uncopyable, but_for
from litflock.strategies.gossip.site.attributes.copies import NEVER_COPIED, PRIMITIVES, contents
from litflock.strategies.gossip.site.attributes.sharing import Kind, is_marked, is_shared_package, items_of, kind_of
from litflock.strategies.gossip.site.attributes.tables import CellEntries, Table, in_cell, tables_of

#: What all nodes together may spend on copies of values that might never change. Larger ones wait for a change.
_COPY_BUDGET_BYTES = 32 * 2**20
_SMALLEST_LIMIT_BYTES, _LARGEST_LIMIT_BYTES = 2**11, 2**20
_BYTES_PER_ITEM = 32
_MAX_ITEMS_COPIED_EARLY = 2**11
#: Past this many items a container is a data set.
_MAX_ITEMS_COPIED = 2**18
#: A linked structure has no end of objects. Past this many, each is taken whole.
_MAX_OBJECTS = 1000


@dataclass
class Found:
    tables: list[Table] = field(default_factory=list)
    deferred: list[Deferred] = field(default_factory=list)
    uncopyable: list[Uncopyable] = field(default_factory=list)
    #: The names of things that are shared by their kind or by a mark, and which of the two.
    shared: dict[str, str] = field(default_factory=dict)
    #: The tables with a value that each node needs a copy of from the start.
    need_copies: dict[Table, None] = field(default_factory=dict)
    kept: list[int] = field(default_factory=list)


class Reach:
    """Objects become tables. Their containers and arrays are copied per node: small ones at once, large ones late."""

    def __init__(self, slots: int) -> None:
        #: What a copy refers to instead of copying it, by id.
        self.kept: dict[int, Any] = {}
        self._budget = _COPY_BUDGET_BYTES // slots

    def keeps(self, thing: Any) -> bool:
        return id(thing) in self.kept

    def from_tables(self, roots: Iterable[Table]) -> Found:
        search = _Search(self, self._budget)
        search.add_tables(roots)
        found = search.run()
        self._budget = search.budget
        return found

    def from_entry(self, table: Table, key: Any, value: Any) -> Found:
        """For a value that was set for all nodes in the middle of the run."""
        search = _Search(self, self._budget)
        search.pending.append((table, table.name_of(key), value))
        return search.run()


class _Search:
    def __init__(self, reach: Reach, budget: int) -> None:
        self._kept = reach.kept
        self._keeps = reach.keeps
        self.budget = budget
        self.pending: deque[tuple[Table, str, Any]] = deque()
        self._found = Found()
        #: By id: what each node gets a copy of from the start, and what waits for a change, with its name.
        self._copied: dict[int, Any] = {}
        self._deferred: dict[int, tuple[str, Any]] = {}
        self._functions: dict[int, tuple[str, Any]] = {}
        self._classes: set[type] = set()
        self._objects = 0

    def add_tables(self, tables: Iterable[Table]) -> None:
        for table in tables:
            if id(table.live) in self._kept:
                continue
            self._keep(table.live)
            self._keep(table.owner)
            self._found.tables.append(table)
            if table.owner is not None:
                self._watch_class_attributes(table)
            entries = table.own().items()
            self.pending += ((table, table.name_of(k), value) for k, value in entries if type(value) not in PRIMITIVES)

    def run(self) -> Found:
        while self.pending:
            self._visit(*self.pending.popleft())
        for name, function in self._functions.values():
            self._visit_closure(name, function)
        for name, values in self._deferred_groups():
            self._watch_for_change(name, values)
        return self._found

    def _visit(self, table: Table, name: str, value: Any) -> None:
        kind = kind_of(value)
        if kind is Kind.CONSTANT or self._keeps(value):
            return
        if kind is Kind.SHARED:
            self._found.shared[name] = "marked" if is_marked(value) else f"a {type(value).__name__}"
        elif kind is Kind.FUNCTION:
            self._visit_function(table, name, value)
        elif id(value) in self._copied:
            self._found.need_copies[table] = None
        elif kind is Kind.OBJECT and self._objects < _MAX_OBJECTS:
            self._objects += 1
            self.add_tables(tables_of(value, name))
        elif kind is Kind.ARRAY and self._affords(size_in_bytes(value)):
            self._copy_early(table, value)
        elif kind is Kind.CONTAINER:
            self._visit_container(table, name, value)
        else:
            self._defer(name, value)

    def _visit_container(self, table: Table, name: str, value: Any) -> None:
        items = self._count_items(value)
        if items > _MAX_ITEMS_COPIED:
            self._keep(value)
            self._give_up_on(name, "it is as large as a data set", value)
        elif items > _MAX_ITEMS_COPIED_EARLY or not self._affords(items * _BYTES_PER_ITEM):
            self._defer(name, value)
        else:
            if not isinstance(value, tuple | frozenset | partial):
                self._copy_early(table, value)
            elif isinstance(value, partial) and all(kind_of(item) in NEVER_COPIED for _, item in items_of(value)):
                # Fusion tells by identity whether the nodes' networks call the same function.
                self._keep(value)
            for key, item in items_of(value):
                if type(item) not in PRIMITIVES:
                    self.pending.append((table, f"{name}[{repr(key) if type(key) in PRIMITIVES else '...'}]", item))

    def _visit_function(self, table: Table, name: str, function: Any) -> None:
        if isinstance(function, MethodType):
            self.pending.append((table, f"{name}.__self__", function.__self__))
        else:
            self._functions.setdefault(id(function), (name, function))

    def _visit_closure(self, name: str, function: Any) -> None:
        """A function is never copied. What it has captured is per node only if the module holds that too."""
        if not isinstance(function, FunctionType):
            if isinstance(owner := getattr(function, "__self__", None), list | dict | set | deque):
                self._watch_captured(name, lambda: owner)
            return
        if _is_framework(function.__globals__.get("__name__", "")):
            return
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if id(in_cell(cell)) in self._copied or id(in_cell(cell)) in self._deferred:
                table = Table(live=CellEntries(variable, cell), name=name, owner=cell)
                if not self._keeps(cell):
                    self._keep(cell)
                    self._found.tables.append(table)
                    self._found.need_copies[table] = None
            else:
                self._watch_captured(f"{name}.{variable}", partial(in_cell, cell))

    def _watch_class_attributes(self, table: Table) -> None:
        if (cls := type(table.owner)) in self._classes:
            return
        self._classes.add(cls)
        for key, holder in class_attributes(cls).items():
            if key not in table.live:
                self._give_up(f"{holder.__name__}.{key}", "it belongs to the class", partial(vars(holder).get, key))

    def _watch_captured(self, name: str, content: Callable[[], Any]) -> None:
        if type(content()) in PRIMITIVES or not self._keeps(content()):
            self._give_up(name, "a function holds it", content)

    def _count_items(self, container: Any) -> int:
        pending = [container]
        seen = {id(container)}
        count = 0
        while pending and count <= _MAX_ITEMS_COPIED:
            for _, item in items_of(pending.pop()):
                count += 1
                if count > _MAX_ITEMS_COPIED:
                    break
                if type(item) in PRIMITIVES or id(item) in seen or self._keeps(item):
                    continue
                seen.add(id(item))
                if (kind := kind_of(item)) is Kind.CONTAINER:
                    pending.append(item)
                elif kind in (Kind.OBJECT, Kind.ARRAY):
                    count += 4
        return count

    def _affords(self, size: int) -> bool:
        if size > min(max(_SMALLEST_LIMIT_BYTES, self.budget // 4), _LARGEST_LIMIT_BYTES):
            return False
        self.budget -= size
        return True

    def _copy_early(self, table: Table, value: Any) -> None:
        self._copied[id(value)] = value
        self._found.need_copies[table] = None

    def _defer(self, name: str, value: Any) -> None:
        self._keep(value)
        self._deferred[id(value)] = name, value

    def _deferred_groups(self) -> list[tuple[str, list[Any]]]:
        """Each deferred value, with all values that are part of it or a view of it. Those can only be copied as one."""
        values = self._copied | {key: value for key, (_, value) in self._deferred.items()}
        keeps = but_for(list(values.values()), self._keeps)
        links = nx.empty_graph(self._deferred)
        holders = {key: key for key in values}
        arrays = {key: value for key, value in values.items() if kind_of(value) is Kind.ARRAY}
        for key in self._deferred:
            for thing, kind in contents(values[key], keeps):
                if kind not in NEVER_COPIED and not isinstance(thing, tuple | frozenset) and not keeps(thing):
                    links.add_edge(key, holders.setdefault(id(thing), key))
                    if kind is Kind.ARRAY:
                        arrays[id(thing)] = thing
        for group in overlapping(list(arrays.values())) if self._deferred else ():
            nx.add_path(links, [holders[id(each)] for each in group])
        groups = []
        for keys in nx.connected_components(links):
            if names := sorted(self._deferred[key][0] for key in keys if key in self._deferred):
                groups.append((names[0], [values[key] for key in keys]))
        return groups

    def _watch_for_change(self, name: str, values: list[Any]) -> None:
        for value in values:
            self._keep(value)
        try:
            deferred = Deferred(name, values, self._keeps)
            if any(kind_of(value) is not Kind.ARRAY for value in values):
                deferred.old_values()
        except Warning:
            raise
        except Exception as error:
            for value in values:
                self._give_up_on(name, f"it cannot be copied ({error})", value)
        else:
            self._found.deferred.append(deferred)

    def _give_up(self, name: str, reason: str, read: Callable[[], Any]) -> None:
        self._found.uncopyable.append(Uncopyable(name, reason, read, self._keeps))

    def _give_up_on(self, name: str, reason: str, kept: Any) -> None:
        self._found.uncopyable.append(Uncopyable(name, reason, lambda: kept, but_for([kept], self._keeps)))

    def _keep(self, thing: Any) -> None:
        if thing is not None and not self._keeps(thing):
            self._kept[id(thing)] = thing
            self._found.kept.append(id(thing))


def class_attributes(cls: type) -> dict[str, type]:
    """The names of the mutable values that an instance finds on its class, each with the class that holds it."""
    holders = {key: base for base in reversed(cls.__mro__) for key in vars(base) if not key.startswith("__")}
    return {
        key: base
        for key, base in holders.items()
        if not _is_framework(base.__module__)
        and kind_of(vars(base)[key]) in (Kind.CONTAINER, Kind.ARRAY, Kind.OBJECT)
        and not hasattr(type(vars(base)[key]), "__get__")
    }


def _is_framework(package: str) -> bool:
    return is_shared_package(package) or f"{package}.".startswith(("torch.", "torchmetrics.", "builtins."))
