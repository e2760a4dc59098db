"""Dictionaries whose entries belong to one node at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, repeat
from operator import is_not, ne
from types import CellType
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

Entries = dict[Any, Any]
_MISSING = object()
#: Set on an object while a run lasts, so that a copy of it comes out plain.
COPY_KEYS = frozenset({"__reduce_ex__", "__deepcopy__"})
LAYER_KEYS = frozenset({*vars(nn.Module()), "forward", "_compiled_call_impl", *COPY_KEYS})
#: A step may add to these, as by `self.target = deepcopy(self.net)`.
_LAYER_REGISTRIES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


@dataclass(eq=False, kw_only=True)
class Table:
    """Most often an object's `__dict__`. The object stays in its place, and each node's entries are put into it."""

    live: MutableMapping[Any, Any]
    #: How the module reaches it, such as `net.0.stats`.
    name: str
    owner: Any = None
    #: The keys that all nodes have in common.
    shared: Collection[Any] = ()
    #: A metric's table is changed for all nodes by a reset, and by nothing else that a callback does to it.
    is_reset: Callable[[], bool] | None = None
    #: Whether it holds a learning rate or its schedule, which a node that joins takes from the others.
    is_schedule: bool = False
    #: Whether it is data, such as a meter, which a node's result should hold a copy of.
    is_data: bool = False
    #: The entries of a node that has not run yet.
    base: Entries = field(default_factory=dict)

    def own(self) -> Entries:
        shared = self.shared
        return {key: value for key, value in self.live.items() if key not in shared}

    def exchange(self, entries: Entries) -> Entries:
        """Put `entries` in, and return what was there."""
        old = self.own()
        for key in old.keys() - entries.keys():
            del self.live[key]
        self.live.update(entries)
        return old

    def name_of(self, key: Any) -> str:
        name = key if isinstance(key, str) else f"[{type(key).__name__ if hasattr(key, 'shape') else key}]"
        return f"{self.name}.{name}".strip(".").replace(".[", "[")


def tables_of(thing: Any, name: str, stored: Collection[int] = (), shared: Collection[str] = ()) -> list[Table]:
    """The tables of an object. `stored` has the ids of tensors that are per node already."""
    table = Table(live=vars(thing), name=name, owner=thing, shared=shared)
    if not isinstance(thing, nn.Module):
        table.is_schedule = isinstance(thing, LRScheduler)
        table.is_data = not isinstance(thing, LRScheduler | Optimizer)
        return [table]
    table.shared = shared or LAYER_KEYS
    if isinstance(thing, Metric):
        table.shared = LAYER_KEYS | {"distributed_available_fn"}
        table.is_reset = partial(_is_reset, thing)
    registries = [each for key in _LAYER_REGISTRIES if isinstance(each := vars(thing).get(key), dict)]
    return [
        table,
        *(Table(live=each, name=name, shared={k for k, v in each.items() if id(v) in stored}) for each in registries),
    ]


def _is_reset(metric: Metric) -> bool:
    """A callback that computes a metric which the first node never updated has not reset it."""
    return not metric.update_called and metric._computed is None


def in_cell(cell: CellType) -> Any:
    """None for a variable that has not been set yet."""
    try:
        return cell.cell_contents
    except ValueError:
        return None


class CellEntries(MutableMapping[str, Any]):
    """A variable that a function has captured, as a dictionary of one entry."""

    def __init__(self, name: str, cell: CellType) -> None:
        self._name = name
        self._cell = cell

    def __getitem__(self, key: str) -> Any:
        return self._cell.cell_contents

    def __setitem__(self, key: str, value: Any) -> None:
        self._cell.cell_contents = value

    def __delitem__(self, key: str) -> None:
        raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        return iter([self._name])

    def __len__(self) -> int:
        return 1


class QuietTables:
    """Tables that still hold their `base` for every node. A network has thousands, so C loops look them over."""

    def __init__(self, tables: Iterable[Table]) -> None:
        self.tables = list(tables)
        self._lives = [table.live for table in self.tables]
        self._sizes = [-1] * len(self.tables)
        self._table_of_entry = [table for table in self.tables for _ in table.base]
        self._holders: list[Any] = [table.live for table in self._table_of_entry]
        self._keys = [key for table in self.tables for key in table.base]
        self._values = [value for table in self.tables for value in table.base.values()]

    def changed(self) -> list[Table]:
        """The caller must replace this object if there are any, or put their entries back."""
        sizes = list(map(len, self._lives))
        now = map(dict.get, self._holders, self._keys, repeat(_MISSING))
        found = list(compress(self._table_of_entry, map(is_not, now, self._values)))
        if sizes != self._sizes:
            resized = compress(self.tables, map(ne, sizes, self._sizes))
            grown = [table for table in resized if table.own().keys() != table.base.keys()]
            found += grown
            self._sizes = self._sizes if grown else sizes
        return list(dict.fromkeys(found)) if found else found
