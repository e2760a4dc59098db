"""An edge list whose nodes have names, as in `oslo,bergen`."""

import csv
import re
from collections import Counter
from pathlib import Path

from scipy.sparse import csr_array

from litflock.common.errors import UsageError
from litflock.strategies.gossip.graphs.cells import NUMBER, Line
from litflock.strategies.gossip.graphs.edge_lists import (
    column_names,
    direction_of,
    end_columns,
    linked,
    names_ends,
    refuse_weights,
)
from litflock.strategies.gossip.graphs.own import folded, numbered_names

_LINK = re.compile(r"<->|->|--|\s[-–—]\s")
_ARROW = re.compile(r"(?<!<)->")


def has_named_nodes(lines: list[Line]) -> bool:
    """Whether most of the lines below the columns' names have words at both ends."""
    heading, rows = _below_heading(lines)
    ends = end_columns(column_names(heading))
    if not ends:
        return False
    pairs = [[cells[end] for end in ends if end < len(cells)] for cells in (_cells(line) for _, line in rows)]
    return 2 * sum(len(pair) == 2 and not any(map(NUMBER.fullmatch, pair)) for pair in pairs) > len(rows)


def read_named_edges(text: str, lines: list[Line], path: Path, nodes: int) -> csr_array:
    heading, lines = _below_heading(lines)
    if not heading:
        heading, lines = _below_titles(lines, nodes)
    if not lines:
        raise UsageError(
            f"The edge list {path} has no edges. Write two nodes on each line, as in '0 1' or 'oslo,bergen'."
        )
    names = column_names(heading)
    pairs, directions = [], []
    for number, line in lines:
        place = f"Line {number} of the edge list {path} is {line.strip()[:40]!r}"
        cells = _cells(line)
        ends = (0, 1) if _LINK.search(line) and len(cells) == 2 else end_columns(names) or (0, 1)
        pair = [cells[end] for end in ends if end < len(cells) and cells[end] and not cells[end].startswith("#")]
        if len(pair) != 2 or len(cells) > max(2, len(names)):
            has_weight = len(cells) > 2 and NUMBER.search(" ".join(cells[2:]))
            raise UsageError(
                f"{place}. {'An edge cannot carry a weight. ' if has_weight else ''}Write two nodes on each line, as "
                f"in 'oslo,bergen' or 'oslo -> bergen'. For your own weights, write a {nodes} x {nodes} matrix."
            )
        others = [(names[at], cell) for at, cell in enumerate(cells) if at not in ends]
        refuse_weights(others[1:] if names[:1] == [""] and 0 not in ends else others, place, nodes)
        pairs.append(pair)
        directions.append(True if len(cells) == 2 and _ARROW.search(line) else direction_of(others, place))
    preamble = "\n".join(text.split("\n")[: lines[0][0] - 1])
    has_arrows = any(_ARROW.search(line) for _, line in lines)
    edges = numbered_names(pairs, nodes, f"The edge list {path}")
    return linked(edges, directions, preamble, lines, path, nodes, has_arrows=has_arrows)


def _below_heading(lines: list[Line]) -> tuple[str, list[Line]]:
    """The line with `source` and `target`, or with their kin, and the lines below it that are no repeat of it."""
    start = next((index for index, (_, line) in enumerate(lines) if names_ends(line)), None)
    if start is None:
        return "", lines
    heading = lines[start][1]
    return heading, [line for line in lines[start + 1 :] if line[1] != heading]


def _below_titles(lines: list[Line], nodes: int) -> tuple[str, list[Line]]:
    """The graph is connected, so a line at the top that shares no node with another is a title or a heading."""
    ends = [set(map(folded, _cells(line)[:2])) for _, line in lines]
    counts = Counter(name for pair in ends for name in pair)
    start = next((index for index, pair in enumerate(ends) if any(counts[name] > 1 for name in pair)), None)
    if start is None:  # one edge at most
        start = len(lines) - (nodes == 2 and bool(lines))
    return lines[start - 1][1] if start else "", lines[start:]


def _cells(line: str) -> list[str]:
    """Split at the strongest separator on the line, so that a name may hold the weaker ones."""
    text = line.rstrip(",;\t| ")
    if separator := next((mark for mark in "\t;|," if mark in text), None):
        try:
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            cells = [text]
    elif len(cells := _LINK.split(text)) < 2:
        cells = re.findall(r"\"[^\"]*\"|'[^']*'|\S+", text)
        cells = re.split("[-–—]", text) if len(cells) == 1 else cells
    return [cell.strip().strip("\"'()[]").strip() for cell in cells]
