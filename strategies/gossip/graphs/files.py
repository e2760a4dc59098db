"""Graphs in files: a text list of edges, or a mixing matrix as text or `.npy`."""

import re
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from litflock.common.errors import UsageError
from litflock.common.text import read_text
from litflock.strategies.gossip.graphs.own import from_edges, from_matrix, from_table

MAX_BYTES = 16 * 2**20
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_SEPARATORS = re.compile(r"->|--|[\s,;|\"'()\[\]]+")
# Comments (but not a spreadsheet's error cells), code fences, networkx's empty edge data and unseen marks.
_IGNORED = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*|```.*|\{\}|[\ufeff\u200b\x1a]")


def read_graph(path: Path, nodes: int) -> csr_array:
    if path.suffix.lower() == ".npy":
        return from_table(_read_array(path), nodes)
    heading, lines = _content_lines(path)
    rows = [_cells(line) for _, line in lines]
    if len(heading) > 2:
        # A further named column may hold remarks. Numbers there could be weights, which must not pass unread.
        rows = [row[:2] if row[2:] and not _NUMBER.fullmatch(row[2]) else row for row in rows]
    all_numbers = all(_NUMBER.fullmatch(cell) for row in rows for cell in row)
    if all_numbers and len(rows) == nodes and all(len(row) == nodes for row in rows):
        values = np.array(rows, dtype=np.float64)
        if nodes != 2 or not np.array_equal(values, np.rint(values)):
            return from_matrix(values, nodes)
    edges = []
    for (number, line), row in zip(lines, rows, strict=True):
        if len(row) != 2 or not all(_NUMBER.fullmatch(cell) and float(cell).is_integer() for cell in row):
            raise UsageError(
                f"Line {number} of the edge list {path} is {line[:40]!r}. Write two node numbers on each line, "
                f"as in '0 1' or '0 -> 1'. For your own weights, write a {nodes} x {nodes} matrix."
            )
        edges.append([float(cell) for cell in row])
    one_way = np.array(["->" in line for _, line in lines])
    arcs = np.array(edges)
    return from_edges(np.concatenate([arcs, arcs[~one_way, ::-1]]), nodes, directed=bool(one_way.any()))


def _content_lines(path: Path) -> tuple[list[str], list[tuple[int, str]]]:
    """The cells of the last heading, and the numbered lines below it."""
    text = _IGNORED.sub("", read_text(path, "edge list", MAX_BYTES))
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if _cells(line)]
    start = next((index for index, (_, line) in enumerate(lines) if not _is_heading(line)), None)
    if start is None:
        raise UsageError(f"The edge list {path} has no edges. Write two node numbers on each line, as in '0 1'.")
    return _cells(lines[start - 1][1]) if start else [], lines[start:]


def _is_heading(line: str) -> bool:
    """A title, a spreadsheet's `sep=;` or column names. "0 x" is none of these: it is a mistyped edge."""
    words = [not _NUMBER.fullmatch(cell) for cell in _cells(line)]
    return all(words) or (words[0] and sum(words) > 1)


def _cells(line: str) -> list[str]:
    return [cell for cell in _SEPARATORS.split(line) if cell]


def _read_array(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"Cannot read the graph {path} ({error}). Save an array of numbers with numpy.save.") from None
