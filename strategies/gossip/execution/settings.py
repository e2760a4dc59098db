"""Everything outside the weights that a forward pass depends on, so that nodes are fused only while it is the same."""

import inspect
import itertools
import operator
import random
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from litflock.strategies.gossip.execution.bytecode import globals_in
from litflock.strategies.gossip.execution.errors import NotFusable
from litflock.strategies.gossip.site.attributes.tables import COPY_KEYS, in_cell
from litflock.strategies.gossip.site.torch_internals import (
    LAYER_HOOKS,
    address_of,
    edit_count,
    has_global_hook,
    has_gradient_hook,
    is_compiled,
    is_compiled_function,
)

#: The home of the hooks that gather `hidden_states` and `attentions` for the result, and do nothing else.
_HARMLESS_HOOKS = "transformers.utils.output_capturing"
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | COPY_KEYS
_SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device})
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_MAX_VALUES = 50_000
_MAX_DEPTH = 12
_MAX_ELEMENTS = 2**18
#: Their classes keep no state of the user's.
_FRAMEWORKS = ("builtins", "torch", "lightning", "lightning_fabric", "pytorch_lightning", "transformers", "peft")
_KEPT = 8
_FREE_MISSES = 24
_USES_PER_MISS = 50

Value = TypeVar("Value")


class Memo(Generic[Value]):
    """What has been worked out for the latest few settings. It refuses a network whose settings keep changing."""

    def __init__(self) -> None:
        self._known: list[tuple[Any, Value]] = []
        self._uses = self._misses = 0

    def get(self, key: Any) -> Value | None:
        self._uses += 1
        for known, value in self._known:
            if known == key:
                return value
        self._misses += 1
        if self._misses > _FREE_MISSES + self._uses // _USES_PER_MISS:
            raise NotFusable("the network's attributes or options change so often that fusing costs more than it saves")
        return None

    def put(self, key: Any, value: Value) -> Value:
        self._known = [(key, value), *self._known[: _KEPT - 1]]
        return value


def settings_of(network: nn.Module) -> Any:
    """A snapshot of the layers, their attributes, and the outside variables that their methods name."""
    if has_global_hook():
        raise NotFusable("a hook is registered on all modules")
    layers = dict(network.named_modules())
    kinds = []
    for name, layer in layers.items():
        if has_hook(layer):
            raise NotFusable(f"{_describe(name, layer)} has a hook, which must see each node alone")
        if is_compiled(layer):
            raise NotFusable(f"{_describe(name, layer)} is compiled")
        for each in layer._parameters.values():
            if each is not None and has_gradient_hook(each):
                raise NotFusable(f"a parameter of {_describe(name, layer)} has a hook, which must see each node alone")
        tensors = (*layer._parameters.items(), *layer._buffers.items())
        kinds.append((name, [(key, each is not None and (each.dtype, each.device)) for key, each in tensors]))
    return kinds, _attributes_of(network, list(layers.values())[1:])


class AttributeWatch:
    """The part of the snapshot that a node's step may change. It is compared for every node, and so has to be quick.

    Most layers hold nothing that can change in place, so it is enough that they hold the very same objects.
    """

    def __init__(self, network: nn.Module) -> None:
        self._plain: list[nn.Module] = []
        self._others: list[nn.Module] = []
        for layer in list(network.modules())[1:]:
            kind: type = type(layer)
            is_plain = all(map(is_constant, _own_attributes(layer).values())) and not _outside_values(kind)
            (self._plain if is_plain else self._others).append(layer)
        self._tables = [vars(layer) for layer in self._plain]
        self._tables += [vars(layer)[key] for layer in self._plain for key in ("_modules", *LAYER_HOOKS)]
        self._entries = self._entries_now()
        self._of_plain = _attributes_of(network, self._plain)
        self._of_others = _attributes_of(network, self._others)

    def differ_in(self, network: nn.Module) -> bool:
        entries = self._entries_now()
        are_same = len(entries) == len(self._entries) and all(map(operator.is_, entries, self._entries))
        if not are_same and _attributes_of(network, self._plain) != self._of_plain:
            return True
        return _attributes_of(network, self._others) != self._of_others

    def _entries_now(self) -> list[Any]:
        filled = list(filter(None, self._tables))
        join = itertools.chain.from_iterable
        return [*map(type, self._plain), *filled, *join(filled), *join(map(dict.values, filled))]


def _attributes_of(root: nn.Module, parts: Sequence[nn.Module]) -> Any:
    read = _Reader().read
    snapshot = []
    layers = (root, *parts)
    for layer in layers:
        own = _own_attributes(layer)
        if layer is root:
            # The strategy replaces it while a step runs.
            own.pop("forward", None)
        if not _SCALARS.issuperset(map(type, own.values())):
            own = {key: read(value) for key, value in own.items()}
        snapshot.append((type(layer), own, dict(layer._modules), has_hook(layer)))
    kinds = dict.fromkeys(map(type, layers))
    return snapshot, [read(look_up()) for kind in kinds for look_up in _outside_values(kind)]


def _own_attributes(layer: nn.Module) -> dict[str, Any]:
    attributes = vars(layer)
    return {key: attributes[key] for key in attributes.keys() - _BOOKKEEPING}


def is_constant(value: Any) -> bool:
    return type(value) in _SCALARS or (type(value) is tuple and _SCALARS.issuperset(map(type, value)))


def has_hook(layer: nn.Module) -> bool:
    if not any(map(vars(layer).get, LAYER_HOOKS)):
        return False
    hooks = (hook for kind in LAYER_HOOKS for hook in vars(layer)[kind].values())
    return any(getattr(hook, "__module__", None) != _HARMLESS_HOOKS for hook in hooks)


def _describe(name: str, module: nn.Module) -> str:
    return f"the layer {name!r} ({type(module).__name__})" if name else f"the network ({type(module).__name__})"


def own_classes(kind: type) -> list[type]:
    """The class and its bases, without those of the frameworks."""
    return [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in _FRAMEWORKS]


def _is_code(value: Any) -> bool:
    return isinstance(value, type | ModuleType | property | classmethod | staticmethod) or inspect.isroutine(value)


@cache
def _outside_values(kind: type) -> list[Callable[[], Any]]:
    """A look-up for each class attribute, global and enclosing variable that a user's `forward` may read or change."""
    found = list(_class_attributes(kind))
    for base in own_classes(kind):
        for key, value in vars(base).items():
            if isinstance(value, FunctionType) and key != "__init__" and not _is_lightning_hook(kind, key):
                found.extend(_variables_of(inspect.unwrap(value), set()))
    return found


def _is_lightning_hook(kind: type, name: str) -> bool:
    """A LightningModule may be its own network, and what its steps and hooks use is no part of that."""
    return name != "forward" and any(
        name in vars(base) for base in kind.__mro__ if "lightning" in base.__module__.partition(".")[0]
    )


def _class_attributes(kind: type) -> Iterator[Callable[[], Any]]:
    for base in own_classes(kind):
        for key, value in vars(base).items():
            if not key.startswith(("__", "_abc")) and not _is_code(value):
                yield partial(vars(base).get, key)


def _variables_of(function: Any, seen: set[Any]) -> Iterator[Callable[[], Any]]:
    seen.add(function)
    scope = function.__globals__
    look_ups = [partial(scope.get, key) for key in sorted(globals_in(function.__code__)) if key in scope]
    for look_up in look_ups + [partial(in_cell, cell) for cell in function.__closure__ or ()]:
        value = look_up()
        if is_compiled_function(value) or not _is_code(value):
            yield look_up
        elif isinstance(value, FunctionType) and value.__globals__ is scope and value not in seen:
            yield from _variables_of(value, seen)
        elif isinstance(value, type) and value.__module__ == function.__module__:
            yield from _class_attributes(value)


class _Same:
    """Equal for the very same object. It keeps that object alive, since a bare `id` may be given out again."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class _Reader:
    """Turns an attribute into a value that compares unequal once it has changed, and equal for a node's own copy."""

    def __init__(self) -> None:
        self._left = _MAX_VALUES
        self._depth = 0
        #: By `id`, with the object, so that its `id` is not given out again. None while it is being read.
        self._seen: dict[int, tuple[Any, Hashable]] = {}

    def read(self, value: Any) -> Hashable:
        if is_constant(value):
            return value
        if id(value) not in self._seen:
            self._left -= 1 + (len(value) if isinstance(value, list | tuple | dict | set) else 0)
            if self._left < 0 or self._depth > _MAX_DEPTH:
                raise NotFusable("the network holds more Python state than can be checked for changes at every step")
            self._seen[id(value)] = value, None
            self._depth += 1
            self._seen[id(value)] = value, self._contents(value)
            self._depth -= 1
        return self._seen[id(value)][1]

    def _contents(self, value: Any) -> Any:
        if isinstance(value, list | tuple | deque):
            return tuple(map(self.read, value))
        if isinstance(value, set | frozenset):
            return frozenset(map(self.read, value))
        if isinstance(value, dict):
            return tuple((self.read(key), self.read(item)) for key, item in value.items())
        if isinstance(value, nn.Module | nn.Parameter | type | ModuleType):
            return _Same(value)
        if isinstance(value, Tensor):
            if value.is_cpu and value.layout is torch.strided and 0 < value.numel() <= _MAX_ELEMENTS:
                # A change through `.data` leaves the version as it was, so these are compared in full.
                contents = value.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
                return value.shape, value.dtype, value.requires_grad and _Same(value), contents.numpy().tobytes()
            # The nodes hold it once, as a copy on write, so any write moves it.
            return _Same(value), edit_count(value), value.layout is torch.strided and address_of(value)
        if isinstance(value, np.ndarray | np.generic):
            return value.tobytes()
        if isinstance(value, _GENERATORS):
            raise NotFusable("the network holds a random generator of its own")
        if is_compiled_function(value):
            raise NotFusable("the network calls a compiled function")
        if isinstance(value, MethodType):
            return value.__func__, self.read(value.__self__)
        if isinstance(value, partial):
            return self.read((value.func, value.args, value.keywords))
        if isinstance(value, FunctionType):
            return value, self.read(list(map(in_cell, value.__closure__ or ())))
        if isinstance(value, itertools.count):
            return repr(value)
        if type(value).__module__ in ("logging", "typing") or not getattr(value, "__dict__", None):
            return _Same(value)
        return type(value), self.read(vars(value))
