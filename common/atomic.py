"""Writes that leave either the old file or the whole new one."""

import errno
import glob
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from litflock.common.errors import UsageError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_confirm: ContextVar[Callable[[], None] | None] = ContextVar("confirm", default=None)


class NoRoomError(UsageError, OSError):
    """The disk is full, or the user's quota is."""


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path, which replaces `path` once the block ends without an error."""
    target = Path(path)
    # Its own suffix keeps a scratch file that a kill left behind out of globs such as *.ckpt.
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    with needing_room(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            if confirm := _confirm.get():
                # Listed before the question, so that a writer which is replaced later cannot take its successor's.
                earlier = set(scratch_files(target)) - {scratch}
                confirm()
                for file in earlier:
                    file.unlink(missing_ok=True)
            scratch.replace(target)
        except FileNotFoundError:
            if confirm := _confirm.get():
                confirm()
            raise
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def only_writer(confirm: Callable[[], None]) -> Iterator[None]:
    """For files that another process writes if this one seems lost. `confirm` raises once that has happened.

    Each write of the block asks just before its file is put in place. A process may freeze between the answer and the
    rename, so each write also deletes the scratch files of earlier writers, which then have nothing left to rename.
    """
    confirm()
    before = _confirm.set(confirm)
    try:
        yield
    finally:
        _confirm.reset(before)


@contextmanager
def needing_room(target: object = None) -> Iterator[None]:
    """Turn a full disk into a `NoRoomError`, also where a library such as torch has wrapped the system's error."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, OSError) and cause.errno in _NO_ROOM:
            file = target or cause.filename or "a file"
            raise NoRoomError(f"Cannot write {file}: {cause.strerror}. Make room there, and start again.") from error
        raise


def scratch_files(target: Path) -> list[Path]:
    """Those of the writes to `target` that are under way or were killed."""
    return list(target.parent.glob(f".{glob.escape(target.name)}.{'?' * 8}.partial"))


def write_text(path: str | os.PathLike[str], text: str, *, private: bool = False) -> None:
    """Write UTF-8 text atomically. Only its owner can read a `private` file."""
    with atomic_path(path) as scratch:
        scratch.touch(0o600 if private else 0o666)
        scratch.write_bytes(text.encode())
