"""The numbers and words on a line of a graph file."""

import re

NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?|\d{1,18}/[1-9]\d{0,17}")
_SEPARATORS = re.compile(r"<->|->|--|[\s,;|\"'()\[\]]+")
#: A line's number, and its text.
Line = tuple[int, str]


def cells_of(line: str) -> list[str]:
    return [cell for cell in _SEPARATORS.split(line) if cell]


def is_whole(cell: str) -> bool:
    return "/" not in cell and bool(NUMBER.fullmatch(cell)) and float(cell).is_integer()
