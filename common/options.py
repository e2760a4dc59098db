"""A name with options in one string, such as `ring:drop_links=0.1,seed=3`, which fits Python, YAML and flags alike."""

import ast
import inspect
import math
import re
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

from litflock.common.errors import UsageError

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def split_options(text: str) -> tuple[str, dict[str, Any]]:
    """Split `name:key=value,key=value`. Values are numbers, truth values, lists of numbers or words."""
    found = re.fullmatch(r"(.*?):\s*([\w-]+\s*=.*)", text.strip())
    if not found:
        return text.strip(), {}
    pairs = (part.partition("=") for part in re.split(r"[,:]\s*(?=[\w-]+\s*=)", found[2]))
    return found[1].strip(), {key.strip().replace("-", "_"): _value(value.strip()) for key, _, value in pairs}


def option_names(function: Callable[..., Any]) -> list[str] | None:
    """The keywords that `function` takes, or None if it takes any."""
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]


def refuse_unknown_options(given: Iterable[str], known: list[str] | None, owner: str) -> None:
    for key in given:
        if known is not None and key not in known:
            raise UsageError(f"{owner} has no option {key!r}. It takes: {', '.join(known) or 'none'}.")


def checked_number(name: str, value: Any, low: float, high: float = math.inf, *, ends: str = "[)") -> float:
    """`value` as a float, if it lies in the interval whose brackets are `ends`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if low < number < high or (number == low and ends[0] == "[") or (number == high and ends[1] == "]"):
            return number
    raise UsageError(f"{name} must be a number in {ends[0]}{low:g}, {high:g}{ends[1]}, not {value!r}.")


def checked_integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise UsageError(f"{name} must be a whole number {span}, not {value!r}.")


def checked_switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be true or false, not {value!r}.")
    return value


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return _WORDS.get(text.lower(), text)
