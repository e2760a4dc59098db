"""A text list of edges. What it says about direction is used, and weights are refused, never passed over."""

import csv
import re
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from litflock.common.errors import UsageError
from litflock.strategies.gossip.graphs.cells import NUMBER, Line, cells_of, is_whole
from litflock.strategies.gossip.graphs.own import from_edges

_SOURCES, _TARGETS = ("source", "src", "from", "sender"), ("target", "dst", "to", "receiver")
_WEIGHTS = re.compile(r"weight|\b(w|cost|value|strength|capacity|bandwidth|latency|distance)\b")
#: Columns whose numbers are no weights.
_REMARKS = re.compile(r"\b(id|index|key|label|name|year|date|since|remarks?|notes?|comments?)\b")
_IS_ONE_WAY = {"directed": True, "undirected": False, "mutual": False, "both": False}
_YES_OR_NO = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_ARROW = re.compile(r"\W*[\d.eE+]+\W*(?<!<)->")


def names_ends(heading: str) -> bool:
    return end_columns(column_names(heading)) is not None


def read_edges(preamble: str, heading: str, lines: list[Line], path: Path, nodes: int) -> csr_array:
    """`preamble` is all the text above the edges, and `heading` its last line that is no comment."""
    names = column_names(heading)
    ends, has_columns = end_columns(names), len(names) > 2 or len(cells_of(heading)) > 2
    edges, directions = [], []
    for number, line in lines:
        place = f"Line {number} of the edge list {path} is {line.strip()[:40]!r}"
        columns = _columns(line, heading) if has_columns else []
        if ends and len(columns) > max(*ends, 1) and all(is_whole(columns[end]) for end in ends):
            pair, used = [columns[end] for end in ends], ends
        else:
            cells, used = cells_of(line), (0, 1)
            has_remark = has_columns and cells[2:] and not NUMBER.fullmatch(cells[2])
            pair = cells[:2] if has_remark or (len(columns) > 2 and columns[:2] == cells[:2]) else cells
            pair = pair[::-1] if ends == (1, 0) and not _ARROW.match(line) else pair
        if len(pair) != 2 or not all(map(is_whole, pair)) or (ends and max(ends) > 1 and used != ends):
            has_weight = len(pair) > 2 and all(map(is_whole, pair[:2])) and NUMBER.search(" ".join(pair[2:]))
            raise UsageError(
                f"{place}. {'An edge cannot carry a weight. ' if has_weight else ''}Write two node numbers on each "
                f"line, as in '0 1' or '0 -> 1'. For your own weights, write a {nodes} x {nodes} matrix."
            )
        others = [(names[at] if at < len(names) else "", cell) for at, cell in enumerate(columns) if at not in used]
        refuse_weights(others[1:] if names[:1] == [""] and 0 not in used else others, place, nodes)
        edges.append([float(cell) for cell in pair])
        directions.append(True if _ARROW.match(line) else direction_of(others, place))
    return linked(
        edges, directions, preamble, lines, path, nodes, has_arrows=any(_ARROW.match(line) for _, line in lines)
    )


def linked(
    edges: list[list[float]],
    directions: list[bool | None],
    preamble: str,
    lines: list[Line],
    path: Path,
    nodes: int,
    *,
    has_arrows: bool,
) -> csr_array:
    """The graph, from each line's edge and whether that line says that it runs one way."""
    if True in directions and None in directions and not has_arrows:
        raise UsageError(
            f"Line {lines[directions.index(None)][0]} of the edge list {path} does not give its direction, "
            "as other lines do. Write Directed or Undirected there."
        )
    if all(direction is None for direction in directions):
        _check_undirected(preamble, edges, path)
    arcs, one_way = np.array(edges), np.array(directions, dtype=bool)
    return from_edges(np.concatenate([arcs, arcs[~one_way, ::-1]]), nodes, directed=bool(one_way.any()))


def _columns(line: str, heading: str) -> list[str]:
    """Cells with their places kept, empty ones too. The heading shows the separator."""
    separator = next((mark for mark in ",;\t|" if mark in heading), " ")
    text = line.strip() if separator == " " else line
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return []


def column_names(heading: str) -> list[str]:
    return [name.lower().replace("_", " ") for name in _columns(heading, heading)]


def end_columns(names: list[str]) -> tuple[int, int] | None:
    sources, targets = ([at for at, name in enumerate(names) if name in ends] for ends in (_SOURCES, _TARGETS))
    return (sources[0], targets[0]) if sources and targets else None


def refuse_weights(others: list[tuple[str, str]], place: str, nodes: int) -> None:
    """Gephi gives every edge of a graph without weights the weight 1."""
    for name, cell in others:
        is_number = NUMBER.fullmatch(cell.replace(",", ".").rstrip("% "))
        is_weight = _WEIGHTS.search(name) or (is_number and not _REMARKS.search(name) and "direct" not in name)
        if is_weight and not re.fullmatch(r"(1([.,]0*)?)?", cell):
            raise UsageError(
                f"{place}, with {cell[:20]!r} in the column {name!r}. An edge cannot carry a weight. "
                f"Remove that column, or write the weights as a {nodes} x {nodes} mixing matrix."
            )


def direction_of(others: list[tuple[str, str]], place: str) -> bool | None:
    """Whether the edge runs one way, if a column says so."""
    for name, cell in others:
        known = _IS_ONE_WAY | _YES_OR_NO if name in ("directed", "is directed") else _IS_ONE_WAY
        if cell.lower() in known:
            return known[cell.lower()]
        if cell and re.search("direct|one.?way", name):
            raise UsageError(f"{place}. Write Directed or Undirected in its column {name!r}, or remove that column.")
    return None


def _check_undirected(preamble: str, edges: list[list[float]], path: Path) -> None:
    if re.search(r"(?<!not )(?<!un-)(?<!non-)\b(directed|digraph)\b", preamble, re.I):
        pairs = {(first, second) for first, second in edges}
        if any((second, first) not in pairs for first, second in pairs):
            raise UsageError(
                f"The edge list {path} calls itself directed, but a line such as '0 1' is a link both ways. "
                "Write a link that runs one way as '0 -> 1', or remove that word."
            )
