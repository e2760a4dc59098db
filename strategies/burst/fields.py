"""Checked reading of stored plans and profiles, which people also edit by hand."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from litflock.common.errors import UsageError
from litflock.common.formats import read_json

LARGEST_NUMBER = 1e18


@contextmanager
def stored_fields(path: str | os.PathLike[str], kind: str, version: int) -> Iterator[dict[str, Any]]:
    """Yield the file's content. A missing or wrong field in the block becomes an error that names the file."""
    content = read_json(path, kind, version=version)
    if content.get("kind") != kind:
        raise UsageError(f"{path} is not a {kind}. Give the {kind}.json that `litflock plan` wrote.")
    try:
        yield content
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise UsageError(f"The {kind} {path} is damaged: {cause}. Repair it or run `litflock plan` again.") from None


def number(value: Any, name: str, least: float = 0.0) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= LARGEST_NUMBER:
        raise UsageError(f"{name} must be a finite number of at least {least:g}, not {value!r}.")
    return float(value)


def whole(value: Any, name: str, least: int = 0) -> int:
    if not number(value, name, least).is_integer():
        raise UsageError(f"{name} must be a whole number, not {value!r}.")
    return int(value)
