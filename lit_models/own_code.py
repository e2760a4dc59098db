"""A user's own optimizer or scheduler, across a checkpoint that holds no code."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from torch import optim

from litflock.common.errors import UsageError

#: The checkpoint's entry with a description of each.
KEY = "own_training"
#: For each of the constructor's arguments, where torch keeps its classes, and their base.
_TORCH = {"optimizer": (optim, optim.Optimizer), "schedule": (optim.lr_scheduler, optim.lr_scheduler.LRScheduler)}
ARGUMENTS = tuple(_TORCH)


def describe(argument: str, build: Any) -> dict[str, Any] | None:
    """One of torch's classes with plain keywords, as plain values. None for anything else."""
    kind, keywords = (build.func, build.keywords) if isinstance(build, partial) and not build.args else (build, {})
    name = getattr(kind, "__name__", "")
    if _torch_class(argument, name) is kind and _is_plain(list(keywords.values())):
        return {"class": name, "keywords": dict(keywords)}
    return None


def rebuild(argument: str, description: dict[str, Any] | None) -> Callable[..., Any]:
    """What `describe` described. If it could not, a function that refuses: the model still serves for evaluation."""
    if description and (kind := _torch_class(argument, description["class"])):
        return partial(kind, **description["keywords"])
    return partial(_refuse, argument)


def _torch_class(argument: str, name: str) -> type | None:
    home, base = _TORCH[argument]
    kind = getattr(home, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, base) else None


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _refuse(argument: str, *_: Any) -> NoReturn:
    raise UsageError(
        f"This model was trained with your own {argument}, which its checkpoint does not hold. "
        f"To train on, pass one again: load_from_checkpoint(path, {argument}=...)."
    )
