"""The file of finished runs. Several processes may fill one, and nothing in it is trained again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from litflock.common.formats import read_json, write_json

#: A run's score, which is None if it diverged, and the bytes that its busiest node sent.
Result = dict[str, float | None]
Record = dict[str, Result]
DIVERGED: Result = {"score": None, "bytes_sent": None}


def read_record(file: Path) -> Record:
    return read_json(file, "record", version=1)["runs"] if file.exists() else {}


def add_to_record(file: Path, name: str, result: Any) -> None:
    # Read again, since another process may have added to it.
    write_json(file, {"runs": {**read_record(file), name: result}}, version=1)


def fill_record(file: Path, runs: Mapping[str, Callable[[], Result]], patterns: Iterable[str]) -> Record:
    """Train the runs that it lacks, in the order of the patterns that their names match."""
    file.parent.mkdir(parents=True, exist_ok=True)
    for pattern in patterns:
        for name, train in runs.items():
            if fnmatchcase(name, pattern) and name not in read_record(file):
                result = train()
                add_to_record(file, name, result)
                print(name, result["score"], flush=True)
    return read_record(file)


def markdown(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
