"""Where the store ends with rank 0, an empty file tells each host that was away that the job has finished."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class FinishNotes:
    """A folder that is missing or cannot be written costs only the note."""

    folder: Path
    #: It tells apart the jobs that share a folder.
    port: int

    def leave_for(self, ranks: Iterable[int]) -> None:
        with suppress(OSError):
            for rank in ranks:
                self._file(rank).touch()

    def exists_for(self, rank: int) -> bool:
        return self._file(rank).exists()

    def remove_for(self, rank: int) -> None:
        with suppress(OSError):
            self._file(rank).unlink()

    def _file(self, rank: int) -> Path:
        return self.folder / f".job{self.port}-finished-without-rank{rank}"
