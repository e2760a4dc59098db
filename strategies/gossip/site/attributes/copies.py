"""Copies of arbitrary values, and whether a value equals its copy."""

import io
import pickle
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from litflock.strategies.gossip.site.attributes.arrays import are_same_arrays, copies_of, size_in_bytes
from litflock.strategies.gossip.site.attributes.sharing import Kind, items_of, kind_of

#: Tells the objects that a copy refers to, instead of copying them.
Keeps = Callable[[Any], bool]

PRIMITIVES = frozenset({type(None), bool, int, float, str})
NEVER_COPIED = (Kind.CONSTANT, Kind.SHARED, Kind.FUNCTION)


class Snapshot:
    """A value as it is now. Pickle walks it, since `deepcopy` has no way to ask which objects to leave alone."""

    def __init__(self, value: Any, keeps: Keeps, clone: bool = True, lazily: bool = False) -> None:
        """Without `clone` it is valid only until one of the value's arrays changes. Raises what pickle raises.

        See `copies_of` for `lazily`.
        """
        stream = io.BytesIO()
        pickler = _Pickler(stream, keeps)
        pickler.dump(value)
        self._keeps = keeps
        self._skeleton = stream.getvalue()
        self._outside = pickler.outside
        arrays = {i: each for i, each in enumerate(self._outside) if kind_of(each) is Kind.ARRAY and not keeps(each)}
        self._arrays = dict(zip(arrays, copies_of(list(arrays.values()), lazily), strict=True)) if clone else arrays

    @property
    def size(self) -> int:
        return len(self._skeleton) + sum(map(size_in_bytes, self._arrays.values()))

    def copies_of_arrays(self) -> dict[int, Any]:
        """For reading only, by the id of the value's own array."""
        return {id(self._outside[index]): array for index, array in self._arrays.items()}

    def copy(self, substitutes: dict[int, Any] | None = None) -> Any:
        """A new value. Objects that are kept can be exchanged for others, given by the id of the old."""
        outside = [(substitutes or {}).get(id(thing), thing) for thing in self._outside]
        for index, array in zip(self._arrays, copies_of(list(self._arrays.values())), strict=True):
            outside[index] = array
        return _Unpickler(self._skeleton, outside).load()

    def differs(self, value: Any) -> bool:
        try:
            now = Snapshot(value, self._keeps, clone=False)
        except Exception:
            return True
        if now._skeleton != self._skeleton or now._arrays.keys() != self._arrays.keys():
            return True
        return not all(
            are_same_arrays(self._arrays[index], new) if index in self._arrays else _is_same(self._outside[index], new)
            for index, new in enumerate(now._outside)
        )


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, keeps: Keeps) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        #: The arrays, and the objects that are not copied.
        self.outside: list[Any] = []
        self._keeps = keeps
        self._indices: dict[int, int] = {}

    def persistent_id(self, thing: Any) -> int | None:
        if type(thing) in PRIMITIVES or type(thing) is bytes:
            return None
        kind = kind_of(thing)
        if not (kind is Kind.ARRAY or kind in NEVER_COPIED or self._keeps(thing)):
            return None
        if id(thing) not in self._indices:
            self._indices[id(thing)] = len(self.outside)
            self.outside.append(thing)
        return self._indices[id(thing)]


class _Unpickler(pickle.Unpickler):
    def __init__(self, skeleton: bytes, outside: list[Any]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._outside = outside

    def persistent_load(self, index: int) -> Any:
        return self._outside[index]


def copy_of(value: Any, keeps: Keeps, substitutes: dict[int, Any] | None = None) -> Any:
    """A deep copy. A part that cannot be copied is shared with the original."""
    if type(value) in PRIMITIVES:
        return value
    try:
        return Snapshot(value, keeps, clone=False).copy(substitutes)
    except Exception:
        if type(value) is dict:
            return {key: copy_of(item, keeps, substitutes) for key, item in value.items()}
        return [copy_of(item, keeps, substitutes) for item in value] if type(value) is list else value


def contents(value: Any, keeps: Keeps) -> Iterator[tuple[Any, Kind]]:
    """The value and all in it that is no constant, through the containers and objects that a copy would enter."""
    pending = [value]
    seen = set()
    while pending:
        thing = pending.pop()
        if type(thing) in PRIMITIVES or id(thing) in seen or (kind := kind_of(thing)) is Kind.CONSTANT:
            continue
        seen.add(id(thing))
        yield thing, kind
        if kind in (Kind.CONTAINER, Kind.OBJECT) and not keeps(thing):
            pending += chain.from_iterable(items_of(vars(thing) if kind is Kind.OBJECT else thing))


def are_equal(first: Any, second: Any, keeps: Keeps, seen: frozenset[int] = frozenset()) -> bool:
    """Whether either could be a copy of the other."""
    if first is second or id(first) in seen:
        return True
    if type(first) in PRIMITIVES and type(second) in PRIMITIVES:
        return first == second or (first != first and second != second)
    kind = kind_of(first)
    if type(first) is not type(second) or kind in NEVER_COPIED or keeps(first) or keeps(second):
        return _is_same(first, second)
    if kind is Kind.ARRAY:
        return are_same_arrays(first, second)
    if kind is Kind.OPAQUE:
        try:
            return not Snapshot(first, keeps, clone=False).differs(second)
        except Exception:
            return False
    if isinstance(first, set | frozenset):
        return first == second
    ours, theirs = (dict(items_of(vars(each) if kind is Kind.OBJECT else each)) for each in (first, second))
    seen |= {id(first)}
    return ours.keys() == theirs.keys() and all(are_equal(ours[key], theirs[key], keeps, seen) for key in ours)


def _is_same(old: Any, new: Any) -> bool:
    """A bound method or a NumPy scalar is a new object each time that it is looked up."""
    return old is new or (type(old) is type(new) and kind_of(old) in (Kind.CONSTANT, Kind.FUNCTION) and old == new)


def undoer(thing: object) -> Callable[[], None]:
    """Takes back what is assigned to the object from now on, or appended to its lists."""
    before = dict(vars(thing))
    lengths = [(value, len(value)) for value in before.values() if isinstance(value, list)]

    def undo() -> None:
        vars(thing).clear()
        vars(thing).update(before)
        for value, length in lengths:
            del value[length:]

    return undo
