"""Notices every write to a value, and to all that the value holds."""

import gc
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import compress, islice
from operator import attrgetter, is_not, ne, not_
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litflock.strategies.gossip.site.attributes.arrays import are_same_arrays, record_of, size_in_bytes
from litflock.strategies.gossip.site.attributes.copies import PRIMITIVES, Keeps, Snapshot
from litflock.strategies.gossip.site.attributes.sharing import Kind, entries_in, items_of, kind_of
from litflock.strategies.gossip.site.copy_on_write import place_of, places_of

#: As many bytes of an array are compared in the time that one item of a container takes.
_BYTES_PER_ITEM = 256
#: From this size on, a NumPy array that has been made read-only is trusted to be so.
_TRUSTED_BYTES = 2**20


class Watch:
    """Keeps a record of each container, object and array in `value`, and compares them with it on request.

    Args:
        value: What to watch.
        keeps: Tells what to leave out, with all that it holds.
        copies: Copies of its arrays that exist already, by the array's id.
        kind: Tells how a thing holds its state.
        last_items: Of a container that is longer, watch only the length and this many items at its end.
    """

    def __init__(
        self,
        value: Any,
        keeps: Keeps,
        *,
        copies: Mapping[int, Any] | None = None,
        kind: Callable[[Any], Kind] = kind_of,
        last_items: int | None = None,
    ) -> None:
        self.value = value
        self._keeps = keeps
        self._kind = kind
        self._last_items = last_items
        self._records: dict[int, _Record] = {}
        #: The same, by how they are checked. A list of outputs has thousands of tensors, so C loops sift those.
        self._lazy = _Sieve()
        self._small = _Sieve()
        self._others: dict[int, _Record] = {}
        #: Roughly the bytes that the records keep alive, now and when they were all in use.
        self._held = 0
        self._add([value], copies or {})
        self._held_in_use = self._held

    def changed(self) -> list[Any]:
        """The containers, objects and arrays that have been written to."""
        changed = [record.thing for record in self._others.values() if record.differs()]
        for record in self._sifted():
            if record.differs():
                changed.append(record.thing)
            else:
                # Something has only asked for the right to write, as `.numpy()` does.
                self._remove(id(record.thing))
                self._add([record.thing], {})
        return changed

    def before(self, thing: Any) -> Any:
        """What a thing that is watched held: a dict of its entries, a list of its items, or an array."""
        return self._records[id(thing)].before()

    def accept(self) -> None:
        """From now on, compare with things as they are."""
        changed = [record.thing for record in self._others.values() if record.differs()]
        # These are not compared, which would make the host wait for a GPU.
        changed += [record.thing for record in self._sifted()]
        for thing in changed:
            self._remove(id(thing))
        self._add(changed, {})
        if self._held > 2 * self._held_in_use + 2**16:
            # Let go of what has left its container.
            for key in list(self._records):
                self._remove(key)
            self._add([self.value], {})
            self._held_in_use = self._held

    @property
    def cost(self) -> int:
        """What `changed` takes, in bytes of an array that take as long to compare."""
        return sum(record.cost for record in self._records.values())

    def _sifted(self) -> list["_Record"]:
        return [self._records[key] for key in (*self._lazy.moved(), *self._small.unequal())]

    def _add(self, things: Iterable[Any], copies: Mapping[int, Any]) -> None:
        pending = list(things)
        while pending:
            thing = pending.pop()
            if id(thing) in self._records or self._keeps(thing):
                continue
            kind = self._kind(thing)
            record: _Record
            if kind is Kind.ARRAY:
                record = _Array(thing, copies.get(id(thing)))
            elif kind is Kind.OPAQUE:
                record = _opaque(thing, self._keeps)
            elif kind in (Kind.CONTAINER, Kind.OBJECT):
                record = _Items(thing, self._last_items)
                pending += [each for each in record.items if type(each) not in PRIMITIVES]
                if entries_in(thing) is not (attributes := getattr(thing, "__dict__", None)) and attributes:
                    pending.append(attributes)
            else:
                continue
            self._records[id(thing)] = record
            self._held += record.size
            if isinstance(record, _Array) and record.place is not None:
                self._lazy.add(thing, record.place)
            elif type(thing) is Tensor and thing.is_cpu and thing.layout is torch.strided and thing.numel() <= 1024:
                self._small.add(thing, record.before())
            elif not isinstance(thing, tuple | frozenset):
                self._others[id(thing)] = record

    def _remove(self, key: int) -> None:
        self._held -= self._records.pop(key).size
        self._lazy.remove(key)
        self._small.remove(key)
        self._others.pop(key, None)


class _Sieve:
    """Tensors, each with what to compare it with. It gives the ids of those that need a closer look."""

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}
        self._known: dict[int, Any] = {}

    def add(self, tensor: Tensor, known: Any) -> None:
        self._tensors[id(tensor)] = tensor
        self._known[id(tensor)] = known

    def remove(self, key: int) -> None:
        if self._tensors.pop(key, None) is not None:
            del self._known[key]

    def moved(self) -> Iterable[int]:
        tensors = self._tensors
        return compress(tensors, map(ne, places_of(tensors.values()), self._known.values())) if tensors else ()

    def unequal(self) -> Iterable[int]:
        tensors = self._tensors
        if not tensors or not all(map(attrgetter("is_cpu"), tensors.values())):
            return tensors
        return compress(tensors, map(not_, map(torch.equal, tensors.values(), self._known.values())))


class _Items:
    """A container or an object is unchanged while it holds the very same objects."""

    def __init__(self, thing: Any, limit: int | None) -> None:
        self.thing = thing
        self._limit = limit
        self._holder = entries if (entries := entries_in(thing)) is not None else thing
        self._length = self._length_now()
        self.items = self._read()
        self.size = 256 + 8 * len(self.items)
        self.cost = _BYTES_PER_ITEM * (8 + len(self.items))

    def differs(self) -> bool:
        return self._length_now() != self._length or any(map(is_not, self._read(), self.items))

    def before(self) -> Any:
        half = len(self.items) // 2
        is_dict = isinstance(self._holder, dict)
        return dict(zip(self.items[:half], self.items[half:], strict=True)) if is_dict else self.items

    def _length_now(self) -> int:
        return len(self._holder.keywords if isinstance(self._holder, partial) else self._holder)

    def _read(self) -> list[Any]:
        holder, limit = self._holder, self._limit
        if isinstance(holder, partial):
            return [item for _, item in items_of(holder)]
        if limit is None or self._length <= limit:
            return [*holder.keys(), *holder.values()] if isinstance(holder, dict) else list(holder)
        if isinstance(holder, dict):
            return [*islice(reversed(holder.keys()), limit), *islice(reversed(holder.values()), limit)]
        return list(islice(reversed(holder) if isinstance(holder, list | tuple | deque) else holder, limit))


class _Array:
    """torch moves a tensor away from its lazy copy before any write. Other memory can only be compared in full."""

    def __init__(self, thing: Any, copy: Any) -> None:
        self.thing = thing
        may_be_lazier = isinstance(thing, Tensor) and copy is not None and place_of(copy) != place_of(thing)
        self._old = record_of(thing) if copy is None or may_be_lazier else copy
        #: Where it lies while it is unchanged, if it has a lazy copy.
        self.place = place if isinstance(thing, Tensor) and (place := place_of(thing)) == place_of(self._old) else None
        if self.place is None and copy is not None:
            self._old = copy
        self.size = 512 + size_in_bytes(thing)
        is_read = self.place is None and not _is_trusted(thing)
        self.cost = 16 * _BYTES_PER_ITEM + is_read * size_in_bytes(thing)

    def differs(self) -> bool:
        return not _is_trusted(self.thing) and not are_same_arrays(self._old, self.thing)

    def before(self) -> Any:
        return self._old


class _Pickled:
    """An object whose state shows only when it is pickled."""

    def __init__(self, thing: Any, keeps: Keeps) -> None:
        self.thing = thing
        self._snapshot = Snapshot(thing, keeps)
        self.size = self.cost = self._snapshot.size

    def differs(self) -> bool:
        return self._snapshot.differs(self.thing)

    def before(self) -> Any:
        return self._snapshot.copy()


class _Referents:
    """What an object that cannot be pickled refers to: a generator's variables, for example."""

    size = cost = 16 * _BYTES_PER_ITEM

    def __init__(self, thing: Any) -> None:
        self.thing = thing
        self._referents = _referents(thing)

    def differs(self) -> bool:
        return list(map(id, _referents(self.thing))) != list(map(id, self._referents))

    def before(self) -> Any:
        return self._referents


_Record = _Items | _Array | _Pickled | _Referents


def _opaque(thing: Any, keeps: Keeps) -> _Pickled | _Referents:
    try:
        return _Pickled(thing, keeps)
    except Exception:
        return _Referents(thing)


def _referents(thing: Any) -> list[Any]:
    # Python 3.10 keeps a generator's variables in a frame.
    parts = gc.get_referents(thing)
    return parts + gc.get_referents(*(part for part in parts if isinstance(part, FrameType)))


def _is_trusted(array: Any) -> bool:
    if not isinstance(array, np.ndarray) or array.nbytes < _TRUSTED_BYTES:
        return False
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    return array is None or isinstance(array, bytes)
