"""Which kinds of object all nodes have in common, and how the others hold their state."""

import functools
import inspect
import io
import numbers
import operator
import weakref
from collections import deque
from collections.abc import Iterable
from enum import Enum, auto
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler

T = TypeVar("T")

_CONSTANTS = (
    *(type(None), type(...), numbers.Number, str, bytes, range, slice, Enum, PurePath, MappingProxyType, weakref.ref),
    *(type, ModuleType, property, MethodDescriptorType, inspect.Signature, operator.itemgetter, operator.attrgetter),
    *(np.generic, np.dtype, np.ufunc, torch.dtype, torch.device, torch.Size, torch.memory_format, torch.finfo),
)
_CONTAINERS = (dict, list, set, deque, tuple, frozenset, SimpleNamespace, functools.partial)
_SHARED_CLASSES = (Dataset, Sampler, io.IOBase, np.memmap)
#: Packages whose objects are the job's machinery, its data or its link to the outside, and no node's state.
_SHARED_PACKAGES = (
    *("lightning.", "pytorch_lightning.", "lightning_fabric.", "litflock.strategies.", "litflock.callbacks."),
    *("torch._", "torch.autograd.", "torch.cuda.", "torch.distributed.", "torch.fx.", "torch.jit."),
    *("torch.profiler.", "torch.utils."),
    *("datasets.", "h5py.", "pyarrow.", "tokenizers.", "tiktoken.", "sentencepiece."),
    *("aim.", "clearml.", "comet_ml.", "loguru.", "mlflow.", "neptune.", "optuna.", "tensorboardX.", "wandb."),
    *("matplotlib.", "rich.", "tqdm.", "_csv.", "csv.", "logging.", "socket.", "sqlite3.", "subprocess.", "tempfile."),
    *("_thread.", "threading.", "_queue.", "queue.", "asyncio.", "concurrent.", "multiprocessing.", "unittest."),
    *("datetime.", "re.", "typing.", "weakref."),
)
#: Packages whose objects fill caches when they are only read. What they pickle is their real state.
_OPAQUE_PACKAGES = ("omegaconf.", "pandas.")

#: What `shared` has marked, by id. A list or a dict takes no weak reference, so the mark keeps it alive.
_marked: dict[int, Any] = {}


def shared(thing: T) -> T:
    """Mark an object as common to all the gossip nodes of a process, and return it.

    Whatever else a module can reach is each node's own. Mark a recorder or a cache that all nodes should write to:

    >>> seen = shared([])

    The mark belongs to this one object, and not to copies of it. Each process has its own.
    """
    key = id(thing)
    try:
        _marked[key] = weakref.ref(thing, lambda _: _marked.pop(key, None))
    except TypeError:
        _marked[key] = thing
    return thing


def is_marked(thing: object) -> bool:
    return id(thing) in _marked


class Kind(Enum):
    CONSTANT = auto()
    SHARED = auto()
    FUNCTION = auto()
    #: A tensor or a NumPy array.
    ARRAY = auto()
    CONTAINER = auto()
    #: Its whole state lies in its `__dict__`.
    OBJECT = auto()
    #: Its state shows only when it is pickled, as a random generator's does, or not at all.
    OPAQUE = auto()


def kind_of(thing: object, heeds_marks: bool = True) -> Kind:
    kind = _kind_of_class(type(thing))  # type: ignore[arg-type]
    if kind is Kind.CONSTANT:
        return kind
    if heeds_marks and id(thing) in _marked:
        return Kind.SHARED
    if isinstance(thing, np.ndarray) and kind is Kind.ARRAY and thing.dtype.hasobject:
        return Kind.OPAQUE
    return Kind.OBJECT if kind is Kind.CONTAINER and getattr(thing, "__dict__", None) is thing else kind


def is_shared_package(module_name: str) -> bool:
    return f"{module_name}.".startswith(_SHARED_PACKAGES)


def items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    """Each thing in a container, after the key, name or position that it has there."""
    if isinstance(container, dict):
        return dict.items(container)
    if isinstance(container, SimpleNamespace):
        return vars(container).items()
    if isinstance(container, functools.partial):
        return [("func", container.func), *enumerate(container.args), *container.keywords.items()]
    return enumerate(container)


def entries_in(thing: Any) -> dict[Any, Any] | None:
    """The dict that holds the state of a dict or an object. None for anything else."""
    if isinstance(thing, dict):
        return thing
    return vars(thing) if isinstance(thing, SimpleNamespace) or kind_of(thing, False) is Kind.OBJECT else None


class _Plain:
    pass


@functools.lru_cache(maxsize=4096)
def _kind_of_class(cls: type) -> Kind:
    if cls is object or issubclass(cls, _CONSTANTS):
        return Kind.CONSTANT
    if issubclass(cls, FunctionType | MethodType | BuiltinFunctionType):
        return Kind.FUNCTION
    if issubclass(cls, _SHARED_CLASSES):
        return Kind.SHARED
    if issubclass(cls, Tensor | np.ndarray):
        return Kind.ARRAY
    if issubclass(cls, _CONTAINERS):
        return Kind.CONTAINER
    if issubclass(cls, nn.Module):
        return Kind.OBJECT
    if issubclass(cls, torch.Generator) or f"{cls.__module__}.".startswith(_OPAQUE_PACKAGES):
        return Kind.OPAQUE
    if any(is_shared_package(base.__module__) for base in cls.__mro__ if base.__name__ not in ("Generic", "Protocol")):
        return Kind.SHARED
    if any("Tokenizer" in base.__name__ for base in cls.__mro__):
        return Kind.SHARED
    # Slots and the fields of a C type make an instance larger than a plain one.
    is_plain = cls.__dictoffset__ and cls.__basicsize__ <= _Plain.__basicsize__
    return Kind.OBJECT if is_plain else Kind.OPAQUE
