"""A trace that was saved as one column of a table."""

import csv
import re

from litflock.common.errors import UsageError
from litflock.datamodules.arrivals.headings import Heading, is_unit, read_heading

#: A line's number, and its text.
Line = tuple[int, str]
#: What a spreadsheet leaves at the end of a line.
PADDING = ",;\t \x1a"
_SEPARATORS = "\t;|,"
_SUMMARY = re.compile(r"((grand|sub) ?)?(total|sum|mean|average)s?:?", re.I)
_PLAIN = "Save the gaps alone, one number a line."


def trace_column(lines: list[Line], name: str) -> list[Line]:
    """The column whose heading names gaps or times, with that heading. Lines that are no table stay as they are."""
    lines = _without_titles(lines)
    if len(lines) < 2:
        return lines
    title = lines[0][1].rstrip(PADDING)
    separator = next(
        (mark for mark in _SEPARATORS if mark in title and any(mark in line for _, line in lines[1:])), None
    )
    if separator is None or not re.search(r"[^\W\d_]{2}", title):
        return lines
    try:
        names, *rows = (
            next(csv.reader([line.rstrip(PADDING)], delimiter=separator, skipinitialspace=True)) for _, line in lines
        )
    except csv.Error:
        return lines
    if len(names) < 2:  # the separator was in quotes
        return lines
    if separator == "," and ", " in title and not any(", " in line for _, line in lines[1:]):
        if is_unit(names[-1]):  # "Gap, ms"
            return lines
        raise UsageError(f"{name} has the heading {title!r:.60}, so its commas may be decimal or not. {_PLAIN}")
    ranks = [_likelihood(read_heading(each)) for each in names]
    if not max(ranks) or ranks.count(max(ranks)) > 1:
        raise UsageError(f"{name} has the columns {title!r:.60}, and no single one names the gaps. {_PLAIN}")
    column = ranks.index(max(ranks))
    for (number, line), row in zip(lines[1:], rows, strict=True):
        row += [""] * (column + 1 - len(row))
        if len(row) > len(names):
            raise UsageError(f"{name} has {line!r:.40} at line {number}, which does not fit its heading. {_PLAIN}")
    kept = zip(lines, [names, *rows], strict=True)
    return [
        (number, row[column])
        for (number, _), row in kept
        if row is names or not column or not _SUMMARY.fullmatch(row[0].strip())
    ]


def check_for_row_numbers(cells: list[Line], name: str) -> None:
    """Without a heading, `0,12` and `1,5` look like decimals."""
    starts = [re.fullmatch(r"(\d{1,9}),\d+", cell) for _, cell in cells]
    numbers = [int(start[1]) for start in starts if start]
    if len(numbers) == len(cells) > 2 and numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        raise UsageError(f"{name} counts up before its commas, so it may have a column of row numbers. {_PLAIN}")


def _without_titles(lines: list[Line]) -> list[Line]:
    """A heading that names its unit needs nothing of the words above it."""
    for index, (_, line) in enumerate(lines):
        cells = re.split(f"[{_SEPARATORS}]", line)
        if any(re.fullmatch(r"[\W\d_]*\d[\W\d_]*", cell) for cell in cells):
            break
        if any(_likelihood(heading) and heading.units for heading in map(read_heading, cells) if heading):
            return lines[index:]
    return lines


def _likelihood(heading: Heading | None) -> int:
    """A unit alone says nothing in a table, where `latency_ms` has one too."""
    return 0 if heading is None else 2 if heading.names_gaps else int(heading.names_times)
