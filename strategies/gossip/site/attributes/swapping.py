"""Every node's plain attributes and objects: lists of outputs, counters, meters, metric states, learning rates."""

from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from typing import Any, TypeVar
from weakref import WeakSet

from litflock.strategies.gossip.site.attributes.changes import Changes, Mark
from litflock.strategies.gossip.site.attributes.common_values import Deferred, Uncopyable
from litflock.strategies.gossip.site.attributes.copies import PRIMITIVES, are_equal, contents, copy_of
from litflock.strategies.gossip.site.attributes.reach import Found, Reach
from litflock.strategies.gossip.site.attributes.sharing import Kind
from litflock.strategies.gossip.site.attributes.tables import Entries, QuietTables, Table

T = TypeVar("T")


class OwnAttributes:
    """One node's entries. For a table that is missing here, it has the base."""

    def __init__(self) -> None:
        self.entries: dict[Table, Entries] = {}


class NodeAttributes:
    """Gives each of `count` nodes, and the average model, its own state in all that the tables can reach.

    Most tables never change. Those are looked over after each turn, and only the others are exchanged.
    What changes between turns, while one slot rests on show, is meant for all nodes.
    """

    def __init__(self, tables: Sequence[Table], count: int) -> None:
        self._count = count
        self._slot = 0
        #: The slot that is on show between turns.
        self.resting = 0
        self._reach = Reach(count + 1)
        #: Tells what stays in its place, whichever node is on show.
        self.keeps = self._reach.keeps
        self._deferred: list[Deferred] = []
        self._uncopyable: list[Uncopyable] = []
        self._rounds = 0
        self._slots = [OwnAttributes() for _ in range(count + 1)]
        #: Those in the slots, and the exported ones that someone still holds.
        self._nodes = WeakSet(self._slots)
        self._active: dict[Table, None] = {}
        self._quiet = QuietTables([])
        self._at_rest: dict[Table, Mark] = {}
        self._at_evaluation: dict[Table, Mark] = {}
        #: What came with each value that was set for all nodes, to let go of when it is set again.
        self._set_later: dict[tuple[Table, Any], tuple[Any, Found]] = {}
        self._found = self._reach.from_tables(tables)
        self._take(self._found)

    # Turns

    def show(self, slot: int) -> None:
        if slot != self._slot:
            self._end_turn()
            self._exchange(self._slots[self._slot], self._slots[slot])
            self._slot = slot

    def rest(self) -> None:
        self.show(self.resting)

    def rest_on(self, slot: int) -> None:
        """Between turns, choose whose attributes the code that runs once sees."""
        if slot != self.resting:
            self.spread_changes()
            self.show(slot)
            self.resting = slot
            self.mark_unchanged()

    def spread_changes(self) -> None:
        """Give all nodes what has changed since `mark_unchanged`."""
        if self._slot != self.resting:
            return
        self._activate(self._quiet.changed())
        for deferred in self._deferred:
            if deferred.has_changed():
                deferred.accept()
        for table in list(self._active):
            if (mark := self._at_rest.get(table)) and (changes := mark.changes()):
                self._adopt_new_values(table, changes)
                others = (node.entries.get(table) for node in self._nodes if node is not self._slots[self._slot])
                mark.carry(changes, [table.base, *(each for each in others if each is not None)])
                self._at_rest[table].move_to(table.own())

    def mark_unchanged(self) -> None:
        """The resting slot is on show, and code that runs once per process is about to see it."""
        self._end_turn()
        for table, mark in self._at_rest.items():
            mark.move_to(table.own())
        self._rounds += 1
        # These only bring a warning, so they are looked at ever more rarely, and at each validation and the end.
        if self._rounds.bit_count() == 1:
            self._warn_of_common_changes()

    def mark_evaluated(self) -> None:
        self.rest_on(0)
        self._at_evaluation = {table: Mark(table, table.own(), self.keeps) for table in self._active}

    def update_average(self) -> None:
        """The average model takes no training steps, so it gets what training has changed on the first node."""
        self.rest_on(0)
        self.spread_changes()
        self._warn_of_common_changes()
        self._carry_to_average()

    def undo_changes(self) -> None:
        """Take back what was assigned since `spread_changes`, between turns."""
        self._activate(self._quiet.changed())
        for table, mark in self._at_rest.items():
            table.exchange(mark.entries)
        self.mark_unchanged()

    def add(self, *tables: Table) -> None:
        """Between turns, make more tables per node. One that is known already may have more entries in common."""
        known = {id(table.live): table for table in (*self._quiet.tables, *self._active)}
        for table in tables:
            if (old := known.get(id(table.live))) is not None and (keys := set(table.shared) - set(old.shared)):
                old.shared = {*old.shared, *keys}
                for entries in (old.base, *(node.entries.get(old, {}) for node in self._nodes)):
                    for key in keys:
                        entries.pop(key, None)
                for marks in self._at_rest, self._at_evaluation:
                    if old in marks:
                        marks[old].drop(keys)
        self._take(self._reach.from_tables(tables))

    # Nodes that come and go. These are for the time between turns.

    def has_own(self, slot: int) -> bool:
        """Whether the slot's node differs from one that has not trained, its schedule aside."""
        self.spread_changes()
        return any(self._differs(table, slot) for table in self._active if not table.is_schedule)

    def export(self, slot: int) -> OwnAttributes | None:
        """For `adopt`, in this process. None where the node has nothing of its own.

        While it is held, it goes on getting what is set for all nodes. Give the slot another node before its next turn.
        """
        return self._slots[slot] if self.has_own(slot) else None

    def adopt(self, slot: int, exported: OwnAttributes | None) -> None:
        """Put a node in a slot: for None, one that has not trained yet. It gets the first slot's schedule."""
        self.rest_on(0)
        self.spread_changes()
        node = exported or OwnAttributes()
        if node is self._slots[slot]:
            return
        self._give_schedule([node])
        self._nodes.add(node)
        slots = list(self._slots)
        slots[slot] = node
        self._seat(slots)

    def resize(self, count: int) -> None:
        """Keep the first slots and the average's, and add nodes that have not trained. There may be no node at all."""
        self.rest_on(0)
        self.spread_changes()
        *nodes, average = self._slots
        added = [OwnAttributes() for _ in range(count - len(nodes))]
        self._give_schedule(added if count or not nodes else [average])
        self._nodes.update(added)
        self._seat([*nodes[:count], *added, average])

    def reset_exported(self, owners: Iterable[Any]) -> None:
        """For the nodes that are in no slot, put these objects back as they were at the start."""
        if len(self._nodes) > len(self._slots):
            ids = set(map(id, owners))
            tables = [table for table in self._active if id(table.owner) in ids]
            for node in set(self._nodes) - set(self._slots):
                for table in tables:
                    node.entries.pop(table, None)

    # Questions

    def agree_on(self, groups: Sequence[MutableMapping[str, Any]]) -> bool:
        """Whether all nodes have the same settings in these parameter groups, as they do unless a hook sets them."""
        self.spread_changes()
        for table in self._active:
            if any(table.live is group for group in groups):
                first = table.own()
                others = [node.entries.get(table, table.base) for node in self._slots[1 : self._count]]
                if all(type(value) in PRIMITIVES or type(value) is tuple for value in first.values()):
                    if others.count(first) != len(others):
                        return False
                elif not all(are_equal(first, each, self.keeps) for each in others):
                    return False
        return True

    def are_identical(self) -> bool:
        """A quick test that all nodes hold the very same objects. Of a schedule, only the plain values count."""
        self.spread_changes()
        for table in self._active:
            first = table.own()
            for own in (node.entries.get(table, table.base) for node in self._slots[1:-1]):
                if own.keys() != first.keys():
                    return False
                for key in (key for key, value in first.items() if own[key] is not value):
                    if not table.is_schedule or (type(first[key]) in PRIMITIVES and own[key] != first[key]):
                        return False
        return True

    def copy_out(self, result: T) -> T:
        """A result of a node's turn that stays that node's afterwards, even if it holds an object such as a meter."""
        self._end_turn()
        in_place = {id(each) for table in self._active if table.is_data for each in (table.owner, table.live)}

        def keeps(thing: Any) -> bool:
            return self.keeps(thing) and id(thing) not in in_place

        holds_one = in_place and any(id(thing) in in_place for thing, _ in contents(result, self.keeps))
        return copy_of(result, keeps) if holds_one else result

    def changed_names(self) -> list[str]:
        """The entries in which any slot differs from a node that has not trained. A metric counts as one."""
        self.spread_changes()
        names = (
            table.name if table.is_reset or table.is_schedule else table.name_of(key)
            for table in self._active
            for key in self._changed_keys(table)
        )
        return list(dict.fromkeys(names))

    def shared_names(self) -> dict[str, str]:
        """What all nodes have in common, and why."""
        self._warn_of_common_changes()
        return self._found.shared | {each.name: each.reason for each in self._uncopyable if each.has_changed}

    def held_by(self, slot: int) -> Iterator[Any]:
        """The arrays that the slot's node has to itself."""
        entries = [self._entries(table, slot) or {} for table in self._active]
        return (thing for thing, kind in contents(entries, self.keeps) if kind is Kind.ARRAY and not self.keeps(thing))

    def _give_schedule(self, nodes: Iterable[OwnAttributes]) -> None:
        schedules = [table for table in self._active if table.is_schedule]
        for node in nodes:
            node.entries.update(zip(schedules, copy_of([table.own() for table in schedules], self.keeps), strict=True))

    def _seat(self, slots: list[OwnAttributes]) -> None:
        is_new_first = slots[0] is not self._slots[0]
        if is_new_first:
            self._carry_to_average()
            self._exchange(self._slots[0], slots[0])
        self._slots = slots
        self._count = len(slots) - 1
        if is_new_first:
            self.mark_unchanged()
            self.mark_evaluated()

    def _carry_to_average(self) -> None:
        average = self._slots[-1]
        self._fill(average)
        for table, mark in self._at_evaluation.items() if self._count else ():
            mark.carry(mark.changes(with_updates=True), [average.entries[table]])

    def _take(self, found: Found) -> None:
        """Start to follow what a search has found, as the first node has it now."""
        copies = copy_of([table.own() for table in found.need_copies], self.keeps)
        for table in found.tables:
            table.base = table.own()
        for table, entries in zip(found.need_copies, copies, strict=True):
            if table not in self._active:
                table.base = entries
        self._quiet = QuietTables([*self._quiet.tables, *found.tables])
        self._activate([table for table in found.need_copies if table not in self._active], as_they_are=True)
        self._deferred += found.deferred
        self._uncopyable += found.uncopyable

    def _activate(self, tables: Sequence[Table], as_they_are: bool = False) -> None:
        if tables:
            for table in tables:
                self._active[table] = None
                entries = table.own() if as_they_are else table.base
                self._at_rest[table] = Mark(table, entries, self.keeps)
                self._at_evaluation[table] = Mark(table, entries, self.keeps)
            self._quiet = QuietTables(table for table in self._quiet.tables if table not in self._active)

    def _end_turn(self) -> None:
        """Whatever has changed belongs to the slot on show."""
        self._activate(self._quiet.changed())
        if changed := [each for each in self._deferred if each.has_changed()]:
            self._hand_out(changed)

    def _exchange(self, leaving: OwnAttributes, coming: OwnAttributes) -> None:
        if len(coming.entries) < len(self._active):
            self._fill(coming)
        for table in self._active:
            leaving.entries[table] = table.exchange(coming.entries[table])

    def _fill(self, node: OwnAttributes) -> None:
        missing = [table for table in self._active if table not in node.entries]
        # One copy for all, so that two attributes that are one object stay one object.
        node.entries.update(zip(missing, copy_of([table.base for table in missing], self.keeps), strict=True))

    def _hand_out(self, changed: Sequence[Deferred]) -> None:
        """The node on show keeps the values that it has changed, and every other gets copies of them as they were."""
        by_id = {id(value): each for each in changed for value in each.values}

        def held_in(value: Any) -> list[Deferred]:
            return [by_id[id(thing)] for thing, _ in contents(value, self.keeps) if id(thing) in by_id]

        def keeps(thing: Any) -> bool:
            # Only the containers on the way to such a value are made anew.
            return self.keeps(thing) or not held_in(thing)

        def give_copies(tables: Iterable[Entries]) -> None:
            places = [(entries, key) for entries in tables for key, value in entries.items() if held_in(value)]
            values = [entries[key] for entries, key in places]
            copies = {key: old for each in set(held_in(values)) for key, old in each.old_values().items()}
            for (entries, key), value in zip(places, copy_of(values, keeps, copies), strict=True):
                entries[key] = value

        self._activate([table for table in self._quiet.tables if held_in(table.base)])
        give_copies(table.base for table in self._active)
        for node in self._nodes:
            if node is not self._slots[self._slot]:
                give_copies(node.entries.values())
        for table, mark in self._at_evaluation.items():
            mark.forget(held_in)
            self._at_rest[table].forget(held_in)
        self._deferred = [each for each in self._deferred if each not in changed]
        for key in by_id:
            del self._reach.kept[key]

    def _adopt_new_values(self, table: Table, changes: Changes) -> None:
        """An object that is set for all nodes is treated as if it had been there from the start."""
        for key in changes if table.is_reset is None and not table.is_schedule else ():
            value = table.live.get(key)
            old_value, old = self._set_later.get((table, key), (None, None))
            if old is not None and old_value is not value:
                self._let_go(self._set_later.pop((table, key))[1])
            if type(value) not in PRIMITIVES and changes[key] is None and old_value is not value:
                found = self._reach.from_entry(table, key, value)
                found.need_copies.pop(table, None)
                if found.tables or found.deferred or found.uncopyable:
                    self._set_later[table, key] = value, found
                    self._take(found)

    def _let_go(self, found: Found) -> None:
        for key in found.kept:
            self._reach.kept.pop(key, None)
        self._deferred = [each for each in self._deferred if each not in found.deferred]
        self._uncopyable = [each for each in self._uncopyable if each not in found.uncopyable]
        gone = set(found.tables)
        self._quiet = QuietTables(table for table in self._quiet.tables if table not in gone)
        for table in gone & self._active.keys():
            del self._active[table], self._at_rest[table], self._at_evaluation[table]
            for node in self._nodes:
                node.entries.pop(table, None)

    def _entries(self, table: Table, slot: int) -> Entries | None:
        return table.own() if slot == self._slot else self._slots[slot].entries.get(table)

    def _differs(self, table: Table, slot: int) -> bool:
        entries = self._entries(table, slot)
        return entries is not None and not are_equal(entries, table.base, self.keeps)

    def _changed_keys(self, table: Table) -> Iterator[Any]:
        base = table.base
        for slot in range(self._count + 1):
            if (own := self._entries(table, slot)) is not None:
                for key in base | own:
                    if key not in base or key not in own or not are_equal(base[key], own[key], self.keeps):
                        yield key

    def _warn_of_common_changes(self) -> None:
        for each in self._uncopyable:
            each.warn_of_change()
