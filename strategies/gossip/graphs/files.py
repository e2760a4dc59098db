"""Graphs in files: a text list of edges, or a mixing matrix as text or `.npy`."""

import re
import statistics
from fractions import Fraction
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from litflock.common.errors import UsageError
from litflock.common.text import read_text
from litflock.strategies.gossip.graphs.cells import NUMBER, Line, cells_of, is_whole
from litflock.strategies.gossip.graphs.edge_lists import names_ends, read_edges
from litflock.strategies.gossip.graphs.named_nodes import has_named_nodes, read_named_edges
from litflock.strategies.gossip.graphs.own import from_matrix, from_table

MAX_BYTES = 16 * 2**20
# Comments (but not a spreadsheet's error cells), code fences, networkx's empty edge data and unseen marks.
_IGNORED = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*|```.*|\{\}|[\ufeff\u200b\x1a]")
# `0-1` and `0 - 1`, but not `0 -1`, which names a negative node.
_DASHED_PAIR = re.compile(r"^[^\w\n.-]*(\d+)([-–—]|[^\S\n]+[-–—][^\S\n]+)(\d+)[^\w\n]*$", re.MULTILINE)


def read_graph(path: Path, nodes: int) -> csr_array:
    if path.suffix.lower() == ".npy":
        return from_table(_read_array(path), nodes)
    text = read_text(path, "edge list", MAX_BYTES)
    plain = _DASHED_PAIR.sub(r"\1 \3", _IGNORED.sub("", text))
    lines = [(number, line) for number, line in enumerate(plain.split("\n"), 1) if cells_of(line)]
    start = next((index for index, (_, line) in enumerate(lines) if not _is_heading(line)), None)
    if start is None or has_named_nodes(lines):
        return read_named_edges(text, lines, path, nodes)
    heading = lines[start - 1][1] if start else ""
    if named := [index for index in range(start) if names_ends(lines[index][1])]:
        # Below the columns' names, a line with a number in it is an edge, however it is mistyped.
        heading = lines[named[-1]][1]
        start = next(
            at for at in range(named[-1] + 1, start + 1) if at == start or any(map(is_whole, cells_of(lines[at][1])))
        )
    lines = lines[start:]
    if not names_ends(heading) and _is_matrix([cells_of(line) for _, line in lines], nodes):
        return from_matrix(_read_matrix(heading, lines, path), nodes)
    preamble = "\n".join(text.split("\n")[: lines[0][0] - 1])
    return read_edges(preamble, heading, lines, path, nodes)


def _is_heading(line: str) -> bool:
    """A title, a spreadsheet's `sep=;` or column names. "0 x" is none of these: it is a mistyped edge."""
    words = [not NUMBER.fullmatch(cell) for cell in cells_of(line)]
    return all(words) or (words[0] and sum(words) > 1)


def _is_matrix(rows: list[list[str]], nodes: int) -> bool:
    """Whether the file is meant as a matrix, even a faulty one, so that a message can speak of the right thing."""
    width = statistics.median_high(sum(bool(NUMBER.fullmatch(cell)) for cell in row) for row in rows)
    starts_with_nodes = [len(row) > 1 and is_whole(row[0]) and is_whole(row[1]) for row in rows]
    if width <= 2:
        return width == len(rows) == 2 and not any(starts_with_nodes)
    if width > 3 and (abs(len(rows) - width) <= 1 or (width >= nodes and len(rows) - nodes in (0, 1))):
        return True
    # A weight is at most 1, so a larger whole number in the second column is a node's.
    has_nodes = any(is_edge and float(row[1]) > 1 for is_edge, row in zip(starts_with_nodes[1:], rows[1:], strict=True))
    return len(rows) > 1 and not has_nodes and not (all(starts_with_nodes) and len(rows) != nodes)


def _read_matrix(heading: str, lines: list[Line], path: Path) -> np.ndarray:
    rows = _without_labels(cells_of(heading), [(number, cells_of(line)) for number, line in lines])
    width = statistics.mode(len(row) for _, row in rows)
    for number, row in rows:
        if wrong := [cell for cell in row if not NUMBER.fullmatch(cell)]:
            raise UsageError(
                f"Line {number} of the mixing matrix {path} has {wrong[0][:40]!r}, which is not a number. "
                "Write each weight as in 0.25 or 1/3."
            )
        if len(row) != width or width != len(rows):
            raise UsageError(
                f"Line {number} of the mixing matrix {path} has {len(row)} weights, and the matrix has {len(rows)} "
                "rows. Write one weight for each node, zeros too, and use decimal points."
            )
    return np.array([[float(Fraction(cell) if "/" in cell else cell) for cell in row] for _, row in rows])


def _without_labels(heading: list[str], rows: list[tuple[int, list[str]]]) -> list[tuple[int, list[str]]]:
    """pandas and spreadsheets put the nodes' numbers or names above the columns and before the rows."""

    def counts_up(cells: list[str]) -> bool:
        numbers = [float(cell) if is_whole(cell) else None for cell in cells]
        return len(cells) > 1 and any(numbers == list(range(first, first + len(cells))) for first in (0, 1))

    if counts_up(top := rows[0][1][1 - len(rows) :]) and len(top) == len(rows) - 1:
        heading, rows = top, rows[1:]
    labels = [row[0] for _, row in rows]
    is_one_too_wide = statistics.mode(len(row) for _, row in rows) == len(rows) + 1
    if is_one_too_wide and (counts_up(labels) or labels == heading[-len(rows) :]):
        return [(number, row[1:]) for number, row in rows]
    return rows


def _read_array(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"Cannot read the graph {path} ({error}). Save an array of numbers with numpy.save.") from None
