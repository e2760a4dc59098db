"""Figures drawn without pyplot, so that they need no screen and leave the user's backend alone."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from litflock.common.atomic import atomic_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float = 7.0, height: float = 4.0) -> "Figure":
    """An empty figure, sized in inches."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=120, layout="constrained")


def save_figure(figure: "Figure", path: str | os.PathLike[str]) -> None:
    """Write the figure atomically, in the format of the path's suffix."""
    with atomic_path(path) as scratch:
        figure.savefig(scratch, format=Path(path).suffix.lstrip("."))


def literal(label: str) -> str:
    """A user's text as a label that matplotlib does not read as mathematics."""
    return label.replace("$", r"\$")
