"""Tables and warnings for the terminal."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from litflock.config.secrets import shown
from litflock.launching.world import current_world


def warn(message: str) -> None:
    """Say it once for the whole job, on standard error."""
    if current_world().rank == 0:
        print(f"litflock: {shown(message)}", file=sys.stderr)


def quoted(path: str | os.PathLike[str]) -> str:
    """A path as one operand of a command that the user is told to run."""
    text = os.fspath(path)
    text = f"./{text}" if text.startswith("-") else text
    return f'"{text}"' if sys.platform == "win32" else shlex.quote(text)


def print_table(rows: Sequence[Mapping[str, str]], text_columns: int) -> None:
    """Print rows with equal keys. The first `text_columns` are aligned left, and figures are never cut or folded."""
    table = new_table(*rows[0], numbers_from=text_columns, collapse_padding=True, show_edge=False)
    for row in rows:
        table.add_row(*row.values())
    new_console(width=1000).print(table)


def new_table(*headings: str, numbers_from: int, **style: Any) -> Table:
    columns = (Column(name, justify="left" if at < numbers_from else "right") for at, name in enumerate(headings))
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, **style)


def new_console(**options: Any) -> Console:
    """Users' text, such as a folder's name, is printed as it is."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, **options)
