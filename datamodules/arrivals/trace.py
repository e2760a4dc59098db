"""Recorded gaps between requests."""

import itertools
import json
import os
import re
from collections.abc import Iterable
from numbers import Real
from typing import Any

from litflock.common.errors import UsageError
from litflock.common.text import read_text
from litflock.datamodules.arrivals.headings import Heading, read_heading
from litflock.datamodules.arrivals.tables import PADDING, check_for_row_numbers, trace_column

MAX_TRACE_BYTES = 64 * 2**20
MAX_GAP_SECONDS = 86_400
_FORM = "Give a JSON list of gaps in seconds, or one number a line."
_HEADINGS = "Write one number a line, under a heading that says what they are: gap_s, gap_ms or arrival_time_s."
#: Recorded gaps go up and down. So many distinct values in rising order are more likely times of arrival.
_RISING_VALUES = 8
# A spreadsheet's error, such as #DIV/0! or #N/A, is a lost gap and no comment.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A).*|^sep=.?$|^```\w*$")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(e[-+]?\d+)?", re.I)
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def read_trace(path: str | os.PathLike[str]) -> list[float]:
    """Read gaps in seconds from a JSON list, from a file with one number a line, or from a table's column.

    A heading such as `gap_ms` gives another unit, and one such as `arrival_time_s` marks times of arrival.
    """
    text = read_text(path, "trace", MAX_TRACE_BYTES)
    name = f"The trace {path}"
    if not text.lstrip().startswith(("[", "{")):
        return _from_lines(text, name)
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid JSON ({error}). {_FORM}") from None
    if not isinstance(values, list):
        raise UsageError(f"{name} holds a JSON object. {_FORM}")
    return _unless_rising(checked_gaps(values, name), name, _RISING_VALUES)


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


def _from_lines(text: str, name: str) -> list[float]:
    lines = text.split("\n")
    rows = [(number, row) for number, line in enumerate(lines, 1) if _cell(row := _COMMENT.sub("", line))]
    cells = [(number, _cell(cell)) for number, cell in trace_column(rows, name)]
    # `diff` leaves the first gap empty.
    cells = [entry for index, entry in enumerate(cells) if entry[1] or index != 1]
    heading = read_heading(cells[0][1]) if cells else None
    if not (heading and heading.units):
        _check_comments(lines[: cells[0][0]] if cells else [], name)
    if heading is None:
        check_for_row_numbers(cells, name)
        return _unless_rising(_checked(_numbers(cells), name), name, _RISING_VALUES)
    title = cells.pop(0)[1]
    if heading.foreign_unit or len(heading.units) > 1 or not (heading.units or _is_in_seconds(heading, title)):
        raise UsageError(f"{name} has the heading {title!r:.60}, which names no single unit of time. {_HEADINGS}")
    check_for_row_numbers(cells, name)
    (unit,) = heading.units or [1.0]
    entries = _differences(_numbers(cells), name) if heading.names_times else _numbers(cells)
    gaps = _checked([(place, value * unit if isinstance(value, float) else value) for place, value in entries], name)
    return gaps if heading.names_gaps or heading.names_times else _unless_rising(gaps, name, 3)


def _is_in_seconds(heading: Heading, title: str) -> bool:
    """Gaps with no unit are seconds, unless a bracket holds what may be one. Clocks count in any unit."""
    return not (heading.names_times or re.search(r"[(\[]\s*\w{1,5}\s*[)\]]|^time$", title, re.I))


def _check_comments(lines: list[str], name: str) -> None:
    """`numpy.savetxt` writes its header as a comment. Prose must not set the unit, but it must not be overlooked."""
    for number, line in enumerate(lines, 1):
        comment = line.partition("#")[2]
        said = read_heading(comment) if len(comment.split()) <= 2 or re.search(r"\bin\b|[(\[_:]", comment) else None
        if said and (said.units - {1.0} or said.names_times):
            raise UsageError(
                f"{name} has the comment {comment.strip()!r:.60} at line {number}, so its numbers may not be gaps "
                f"in seconds. {_HEADINGS}"
            )


def _unless_rising(gaps: list[float], name: str, distinct: int) -> list[float]:
    if gaps == sorted(gaps) and len(set(gaps)) >= distinct:
        raise UsageError(f"{name} only ever rises, so it may hold times of arrival and not gaps. {_HEADINGS}")
    return gaps


def _differences(times: list[tuple[str, Any]], name: str) -> list[tuple[str, Any]]:
    if wrong := [entry for entry in times if not isinstance(entry[1], float)]:
        return wrong
    gaps = [(place, time - before) for (_, before), (place, time) in itertools.pairwise(times)]
    if early := [place for place, gap in gaps if gap < 0]:
        raise UsageError(f"{name} has times of arrival that go back at {early[0]}. Sort them. {_HEADINGS}")
    return gaps


def _numbers(numbered: list[tuple[int, str]]) -> list[tuple[str, Any]]:
    cells = [(f"line {number}", cell) for number, cell in numbered]
    # "1,234" alone could be either, so another line has to show that commas are decimal.
    commas = [cell for _, cell in cells if _DECIMAL_COMMA.fullmatch(cell)]
    if not all(map(_THOUSANDS.fullmatch, commas)) and not any("." in cell for _, cell in cells):
        cells = [(place, cell.replace(",", ".")) for place, cell in cells]
    return [(place, _number(cell)) for place, cell in cells]


def _cell(text: str) -> str:
    """Without the quotes and the empty columns of a spreadsheet."""
    return text.strip().rstrip(PADDING).strip("\"'\ufeff").strip().replace("−", "-")


def _number(cell: str) -> float | str:
    try:
        return float(cell)
    except ValueError:
        return cell
