"""Finds the variables that a step can reach and that all nodes share: globals, class attributes, marked objects."""

import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from litflock.strategies.gossip.execution.bytecode import globals_in, names_in
from litflock.strategies.gossip.execution.settings import own_classes
from litflock.strategies.gossip.site.attributes.copies import Keeps
from litflock.strategies.gossip.site.attributes.sharing import Kind, is_marked, items_of, kind_of
from litflock.strategies.gossip.site.attributes.tables import CellEntries, in_cell

#: Libraries may lie outside the interpreter's own folders: a user's, the system's or one on `PYTHONPATH`.
_INSTALLED = frozenset({"site-packages", "dist-packages"})
_BESIDE_TORCH = Path(torch.__file__).parents[1]
#: The search for functions and marked objects goes this far into a container.
_MAX_ITEMS = 64


@dataclass(eq=False)
class Scope:
    """Some variables of a Python module, a class, an object or a closure."""

    read: Callable[[str], Any]
    write: Callable[[str, Any], Any]
    names: tuple[str, ...]


def shared_variables(module: nn.Module, step: str, keeps: Keeps) -> list[Scope]:
    """Those that the step's code names, or that of the user's functions which it names in turn."""
    search = _Search(module, step, keeps)
    while True:
        known = len(search.names)
        scopes = search.run()
        if len(search.names) == known:
            return scopes


class _Search:
    def __init__(self, module: nn.Module, step: str, keeps: Keeps) -> None:
        self._module = module
        self._keeps = keeps
        self._packages = {base.__module__.partition(".")[0] for base in own_classes(type(module))} - {"litflock"}
        #: Any attribute with one of these names is followed, on whichever object.
        self.names = {step, "forward", "__call__", "__enter__", "__setitem__", "__setattr__"}
        self._pending: list[Any] = []
        self._scopes: list[Scope] = []

    def run(self) -> list[Scope]:
        self._pending = [self._module]
        self._scopes = []
        if "trainer" in self.names:
            self._share_attributes(self._module.trainer)
        seen: dict[int, Any] = {}
        while self._pending:
            if id(thing := self._pending.pop()) not in seen:
                seen[id(thing)] = thing
                self._visit(thing)
        return self._scopes

    def _visit(self, thing: Any) -> None:
        if isinstance(thing, FunctionType):
            self._visit_function(thing)
        elif isinstance(thing, MethodType | classmethod | staticmethod):
            self._pending += [thing.__func__, getattr(thing, "__self__", None)]
        elif isinstance(thing, property):
            self._pending += [thing.fget, thing.fset]
        elif isinstance(thing, ModuleType):
            if self._is_users(thing):
                self._share_attributes(thing)
        elif isinstance(thing, type):
            for base in thing.__mro__:
                if self._is_users(inspect.getmodule(base)):
                    self._share_attributes(base)
        elif kind_of(thing, heeds_marks=False) is Kind.CONTAINER:
            self._follow(dict(islice(items_of(thing), _MAX_ITEMS)))
        elif hasattr(thing, "__dict__"):
            self._visit_object(thing)

    def _visit_object(self, thing: Any) -> None:
        self._pending.append(type(thing))
        if kind_of(thing) is not Kind.SHARED:
            self._follow({name: value for name, value in vars(thing).items() if name in self.names})
        elif isinstance(thing, threading.local) or self._is_users(inspect.getmodule(type(thing))):
            self._share_attributes(thing)
        if isinstance(thing, nn.Module):
            self._follow({name: layer for name, layer in thing.named_children() if name in self.names})

    def _visit_function(self, function: FunctionType) -> None:
        self._pending.append(getattr(function, "__wrapped__", None))
        if not self._is_users_code(function.__globals__):
            return
        scope, code = function.__globals__, function.__code__
        self.names |= names_in(code)
        self._share(scope.get, scope.__setitem__, *globals_in(code))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if not self._keeps(cell):
                self._share(partial(_read_cell, cell), CellEntries(name, cell).__setitem__, name)

    def _follow(self, entries: Mapping[Any, Any]) -> None:
        """They may be a node's own, but for those with a mark."""
        self._pending += entries.values()
        for key, value in entries.items():
            if is_marked(value):
                holder = {str(key): value}
                self._share(holder.get, holder.__setitem__, str(key))

    def _share_attributes(self, owner: Any) -> None:
        if not self._keeps(owner):
            self._share(vars(owner).get, partial(setattr, owner), *self.names)

    def _share(self, read: Callable[[str], Any], write: Callable[[str, Any], Any], *names: str) -> None:
        self._scopes.append(Scope(read, write, tuple(sorted(names))))
        self._pending += map(read, names)

    def _is_users(self, home: ModuleType | None) -> bool:
        return home is None or self._is_users_code(vars(home))

    def _is_users_code(self, scope: Mapping[str, Any]) -> bool:
        package = scope.get("__name__", "").partition(".")[0]
        if package in self._packages:
            return True
        return package != "litflock" and package not in sys.stdlib_module_names and not _is_installed(package)


@cache
def _is_installed(package: str) -> bool:
    home = sys.modules.get(package)
    places = [Path(each) for each in (getattr(home, "__file__", None), *getattr(home, "__path__", ())) if each]
    return any(_INSTALLED.intersection(place.parts) or _BESIDE_TORCH in place.parents for place in places)


def _read_cell(cell: Any, _: str) -> Any:
    return in_cell(cell)
