"""Runs a module's step where it can do nothing but compute, so that trying it out leaves no trace.

The step's own code runs, but with other globals and a stand-in for `self`. These give it constants, torch's
mathematics, and the user's functions sealed in the same way. Any other use is refused before it happens. This keeps
honest code from having an effect unnoticed, and is no defence against hostile code.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import nn

from litflock.strategies.gossip.execution.bytecode import globals_in, handles_errors_or_matches, sets_outside_variables
from litflock.strategies.gossip.execution.errors import NotFusable
from litflock.strategies.gossip.execution.settings import has_hook, is_constant
from litflock.strategies.gossip.site.attributes.tables import in_cell
from litflock.strategies.gossip.site.torch_internals import is_compiled

_BUILTINS = {each.__name__: each for each in (abs, dict, enumerate, float, int, len, list, max, min, range, sum, zip)}
_LIBRARIES = (math, torch, nn, nn.functional, torch.linalg, torch.special, torch.fft)
_FACTORIES = (torch.arange, torch.eye, torch.full, torch.linspace, torch.ones, torch.tensor, torch.zeros)
_MISSING = object()


class Sealed:
    """Stands for something that the step may pass around, and not use."""

    __slots__ = ()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotFusable("the step does more than compute")

    # Python answers these for any object. All other operators fail by themselves.
    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = __str__ = __format__ = _refuse
    __getattribute__ = __setattr__ = __delattr__ = _refuse


class Seal:
    """One run of a step.

    Args:
        module: The user's module.
        network: The part of it whose calls go to `on_call`.
        on_call: Gets their arguments, and gives their result.
        on_log: Gets the arguments of each `self.log`.
    """

    def __init__(
        self, module: nn.Module, network: nn.Module, on_call: Callable[..., Any], on_log: Callable[..., None]
    ) -> None:
        self._module = module
        self._network = network
        self._on_call = on_call
        self._on_log = on_log
        #: Each value with its stand-in, by the value's id. One value has one stand-in, so that `is` stays true.
        self._stand_ins: dict[int, tuple[Any, Any]] = {}
        self._reads: list[tuple[Callable[[], Any], Any]] = []

    def run(self, name: str, *args: Any) -> Any:
        try:
            return self._attribute(self._module, name)(*args)
        finally:
            # They refer back to this object, which would keep the step's tensors until Python collects cycles.
            self._stand_ins.clear()

    def would_read_the_same(self) -> bool:
        """Whether all that the run has looked up is still as it was, though another node may be on show."""
        return all(_are_alike(look_up(), value) for look_up, value in self._reads)

    def _read(self, look_up: Callable[[], Any]) -> Any:
        self._reads.append((look_up, value := look_up()))
        return value

    def _admit(self, value: Any) -> Any:
        if value is _MISSING:
            raise NotFusable("the step reads an attribute that is made up on request")
        if is_constant(value) or id(value) in _mathematics():
            return value
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = value, self._stand_in(value)
        return self._stand_ins[id(value)][1]

    def _stand_in(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return lambda *args, **kwargs: self._sealed(value)(*args, **kwargs)
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            return self._method(value.__self__, value.__func__)
        if isinstance(value, nn.Module) or _is_table(value) or any(value is each for each in _LIBRARIES):
            return _View(self, value)
        return Sealed()

    def _attribute(self, thing: Any, name: str) -> Any:
        if isinstance(thing, ModuleType):
            return self._admit(vars(thing).get(name, _MISSING))
        if isinstance(thing, dict):
            # The entries of `self.hparams` are attributes too.
            return self._admit(_MISSING) if type(thing) is dict else self._item(thing, name)
        if thing is self._module and name in ("log", "log_dict", "hparams"):
            return self._of_lightning(name)
        member = inspect.getattr_static(type(thing), name, _MISSING)
        if isinstance(member, property):
            return self._method(thing, member.fget)()
        if (own := self._read(partial(_own_attribute, thing, name))) is not _MISSING:
            return self._admit(own)
        if isinstance(member, FunctionType):
            return self._method(thing, member)
        if isinstance(member, staticmethod):
            return self._admit(member.__func__)
        is_computed = hasattr(type(member), "__get__")
        return self._admit(_MISSING if is_computed else self._read(partial(getattr, type(thing), name, _MISSING)))

    def _item(self, table: Any, key: Any) -> Any:
        if not isinstance(table, dict):
            raise NotFusable("the step indexes a layer")
        return self._admit(self._read(partial(dict.get, table, key, _MISSING)))

    def _of_lightning(self, name: str) -> Any:
        def log_dict(values: Mapping[str, Any], **options: Any) -> None:
            for key, value in values.items():
                self._on_log(key, value, **options)

        if name == "log":
            return self._on_log
        if name == "hparams":
            return self._admit(self._read(partial(getattr, self._module, name)))
        is_lightnings = "lightning" in getattr(self._module, name).__module__.partition(".")[0]
        return log_dict if is_lightnings else Sealed()

    def _call(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_plain = isinstance(layer, nn.Module) and type(layer).__call__ is nn.Module.__call__
        if not is_plain or self._read(partial(has_hook, layer)) or is_compiled(layer):
            raise NotFusable("calling a layer does more than its forward")
        return self._attribute(layer, "forward")(*args, **kwargs)

    def _method(self, layer: nn.Module, function: Any) -> Any:
        if layer is self._network and function is type(layer).forward:
            return self._on_call
        return partial(self._admit(function), self._admit(layer))

    def _sealed(self, function: FunctionType) -> FunctionType:
        code, outside = function.__code__, function.__globals__
        # A write to a global would be lost, a handler could hide a refusal, and `match` would see a stand-in's type.
        if sets_outside_variables(code) or handles_errors_or_matches(code):
            raise NotFusable("the step handles exceptions, or sets a variable outside it")
        names = globals_in(code) & outside.keys()
        scope = {name: self._admit(self._read(partial(outside.get, name))) for name in names}
        cells = [CellType(self._admit(self._read(partial(in_cell, cell)))) for cell in function.__closure__ or ()]
        defaults = tuple(map(self._admit, function.__defaults__ or ()))
        sealed = FunctionType(code, {**scope, "__builtins__": _BUILTINS}, None, defaults, tuple(cells))
        sealed.__kwdefaults__ = {key: self._admit(value) for key, value in (function.__kwdefaults__ or {}).items()}
        return sealed


class _View(Sealed):
    """Stands for a layer, a dictionary or a library. What is read from it is sealed in turn."""

    __slots__ = ("parts",)

    def __init__(self, seal: Seal, thing: Any) -> None:
        object.__setattr__(self, "parts", (seal, thing))

    def __getattribute__(self, name: str) -> Any:
        seal, thing = object.__getattribute__(self, "parts")
        return seal._attribute(thing, name)

    def __getitem__(self, key: Any) -> Any:
        seal, thing = object.__getattribute__(self, "parts")
        return seal._item(thing, key)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        seal, thing = object.__getattribute__(self, "parts")
        return seal._call(thing, *args, **kwargs)

    __iter__ = Sealed._refuse


def _is_table(value: Any) -> bool:
    return type(value) is dict or (isinstance(value, dict) and type(value).__name__ == "AttributeDict")


def _own_attribute(layer: nn.Module, name: str) -> Any:
    tables = vars(layer), layer._modules, layer._parameters, layer._buffers
    return next((table[name] for table in tables if name in table), _MISSING)


def _are_alike(first: Any, second: Any) -> bool:
    return first is second or (is_constant(first) and type(first) is type(second) and first == second)


@cache
def _mathematics() -> frozenset[int]:
    """The ids of functions that depend on their arguments alone, or on a random generator, which vmap notices."""
    by_library = torch.overrides.get_overridable_functions()
    functions = [each for library in _LIBRARIES for each in by_library.get(library, ())]
    return frozenset(map(id, [*functions, *_FACTORIES, *filter(callable, vars(math).values())]))
