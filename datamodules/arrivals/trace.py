"""Recorded gaps between requests."""

import json
import os
import re
from collections.abc import Iterable
from numbers import Real
from typing import Any

from litflock.common.errors import UsageError
from litflock.common.text import read_text

MAX_TRACE_BYTES = 64 * 2**20
MAX_GAP_SECONDS = 86_400
_FORM = "Give a JSON list of gaps in seconds, or one number a line."
_HEADING = re.compile(r"(?!.*(?<![a-z])(ms|us|milli\w*|micro\w*)(?![a-z]))\D*(gap|sec|interval|arrival)\D*", re.I)
# A spreadsheet's error, such as #DIV/0! or #N/A, is a lost gap and no comment.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A).*|^sep=.?$")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(e[-+]?\d+)?", re.I)
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def read_trace(path: str | os.PathLike[str]) -> list[float]:
    """Read gaps in seconds from a JSON list, or from a file with one number a line."""
    text = read_text(path, "trace", MAX_TRACE_BYTES)
    name = f"The trace {path}"
    if not text.lstrip().startswith(("[", "{")):
        return _checked(_lines(text), name)
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid JSON ({error}). {_FORM}") from None
    if not isinstance(values, list):
        raise UsageError(f"{name} holds a JSON object. {_FORM}")
    return checked_gaps(values, name)


def checked_gaps(values: Iterable[Any], name: str = "The trace") -> list[float]:
    """The values as floats, if they are a usable trace."""
    return _checked(((f"entry {number}", value) for number, value in enumerate(values, 1)), name)


def _checked(entries: Iterable[tuple[str, Any]], name: str) -> list[float]:
    gaps = []
    for place, value in entries:
        if isinstance(value, bool) or not isinstance(value, Real) or value != value:
            raise UsageError(f"{name} has {value!r:.40} at {place}, which is not a number. {_FORM}")
        if value < 0:
            raise UsageError(f"{name} has the negative gap {value} at {place}. Gaps are seconds, 0 or more.")
        if not value <= MAX_GAP_SECONDS:
            raise UsageError(f"{name} has a gap of over a day at {place}. Give gaps in seconds, not timestamps.")
        gaps.append(float(value))
    if not gaps:
        raise UsageError(f"{name} is empty. {_FORM}")
    if not any(gaps):
        raise UsageError(f"{name} has only gaps of 0. For requests without a pause, use closed arrivals.")
    return gaps


def _lines(text: str) -> list[tuple[str, Any]]:
    cells = [(f"line {number}", _cell(line)) for number, line in enumerate(text.split("\n"), 1)]
    cells = [(place, cell) for place, cell in cells if cell]
    if cells and _HEADING.fullmatch(cells[0][1]):
        del cells[0]
    # "1,234" alone could be either, so another line has to show that commas are decimal.
    commas = [cell for _, cell in cells if _DECIMAL_COMMA.fullmatch(cell)]
    if not all(map(_THOUSANDS.fullmatch, commas)) and not any("." in cell for _, cell in cells):
        cells = [(place, cell.replace(",", ".")) for place, cell in cells]
    return [(place, _number(cell)) for place, cell in cells]


def _cell(line: str) -> str:
    """A line without its comment, and without the quotes and empty columns of a spreadsheet."""
    return _COMMENT.sub("", line).strip().rstrip(",;\t \x1a").strip("\"'\ufeff").strip().replace("−", "-")


def _number(cell: str) -> float | str:
    try:
        return float(cell)
    except ValueError:
        return cell
