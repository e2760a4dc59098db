"""metrics.csv."""

import csv
import io
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from typing_extensions import override

from litflock.common.formats import write_csv
from litflock.common.text import read_text
from litflock.runs.writer import Writer
from litflock.strategies.gossip.errors import PeerError

#: The share of the run's time that rewriting the file may take.
TIME_SHARE = 0.002


class ResumableCSVLogger(Logger):
    """One atomically written CSV file. Lightning's own logger deletes the earlier rows when a run resumes.

    `writer` says whether the file's rows so far are another host's of this run, and whether this host may write.
    """

    def __init__(self, path: Path, resumed_at_step: int | None = None, writer: Writer | None = None) -> None:
        super().__init__()
        self.path, self._writer, self._has_logged = path, writer or Writer(), False
        self._rows = _rows_before(path, resumed_at_step) if resumed_at_step and path.exists() else []
        self._written = len(self._rows)
        self._next_write = 0.0

    @property
    @override
    def name(self) -> str:
        return ""

    @property
    @override
    def version(self) -> str:
        return ""

    @property
    @override
    def save_dir(self) -> str:
        return str(self.path.parent)

    @property
    @override
    def log_dir(self) -> str:
        return self.save_dir

    @override
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """config.yaml has them."""

    @override
    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        row = _plain({"step": step, **metrics})
        self._inherit_rows(row)
        self._rows.append(row)

    @override
    def save(self) -> None:
        if time.monotonic() >= self._next_write:
            self.flush()

    @override
    def finalize(self, status: str) -> None:
        # A failure that is being reported must not give way to this one.
        with suppress(*(() if status == "success" else (PeerError, OSError))):
            self.flush()

    @rank_zero_only
    def flush(self, ahead: Mapping[str, Any] | None = None) -> None:
        """`ahead` is a row that is about to be logged, and goes into the file already."""
        coming = [_plain(ahead)] if ahead else []
        if coming:
            self._inherit_rows(coming[0])
        if coming or len(self._rows) > self._written:
            started = time.monotonic()
            with self._writer.confirmed():
                write_csv(self.path, [*self._rows, *coming])
            self._written = len(self._rows)
            self._next_write = started + (time.monotonic() - started) / TIME_SHARE

    def _inherit_rows(self, own: dict[str, Any]) -> None:
        if not self._has_logged and own["step"] and self._writer.takes_over and self.path.exists():
            rows = _rows_before(self.path, own["step"] + 1)
            self._rows = [row for row in rows if row["step"] < own["step"] or row.keys() != own.keys()]
            self._written = len(self._rows)
        self._has_logged = True


def _plain(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value.item() if hasattr(value, "item") else value for key, value in row.items()}


def _rows_before(path: Path, step: int) -> list[dict[str, Any]]:
    rows = csv.DictReader(io.StringIO(read_text(path, "metrics file")))
    kept = (row for row in rows if str(row.get("step")).isdigit() and int(row["step"]) < step)
    return [{key: _number(cell) for key, cell in row.items() if cell} for row in kept]


def _number(cell: str) -> Any:
    for kind in (int, float):
        try:
            return kind(cell)
        except (ValueError, TypeError):
            continue
    return cell
