"""Tar archives, read member by member so that none can reach outside its folder."""

import posixpath
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from litflock.common.errors import UsageError

#: CIFAR-100's training file, the largest that any of the data sets has, is 155 MB.
MAX_FILE_BYTES = 256 * 2**20


def read_members(archive: Path, names: Collection[str]) -> dict[str, bytes]:
    """The content of the files with these names, from whichever folder of the archive. Nothing is written."""
    with _opened(archive) as tar:
        return {path.name: stream.read() for path, stream in _files(tar, archive) if path.name in names}


def unpack(archive: Path, target: Path) -> None:
    """Unpack the archive's one top folder as `target`, which appears only when whole."""
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=target.parent) as scratch, _opened(archive) as tar:
        unpacked = Path(scratch, "content")
        for path, stream in _files(tar, archive):
            if len(path.parts) > 1:
                file = unpacked.joinpath(*path.parts[1:])
                file.parent.mkdir(parents=True, exist_ok=True)
                with file.open("wb") as output:
                    shutil.copyfileobj(stream, output)
        unpacked.rename(target)


def read_file(path: Path) -> bytes:
    """An unpacked file, under the same limit as an archive's member."""
    try:
        _check_size(path.stat().st_size, str(path))
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.") from None


@contextmanager
def _opened(archive: Path) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(archive) as tar:
            yield tar
    except (tarfile.TarError, EOFError, KeyError, zlib.error) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise UsageError(f"The archive {archive} is cut short or damaged ({cause}). Get it again.") from None
    except OSError as error:
        raise UsageError(f"Cannot unpack {archive}: {error}. Check the file, and the space beside it.") from None


def _files(tar: tarfile.TarFile, archive: Path) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
    for member in tar:
        link = posixpath.join(posixpath.dirname(member.name), member.linkname) if member.issym() else member.linkname
        if ".." in PureWindowsPath(member.name).parts or _leaves_folder(member.name) or _leaves_folder(link):
            raise UsageError(
                f"The archive {archive} has a member that points outside its folder: {member.name!r}. "
                "It is not safe to use. Get the original."
            )
        _check_size(member.size, f"{member.name} in {archive}")
        if (stream := tar.extractfile(member)) is not None:
            yield PurePosixPath(member.name), stream
    # gzip compares its checksum only at the very end, which tarfile does not reach by itself.
    while tar.fileobj.read(2**20):
        pass


def _leaves_folder(name: str) -> bool:
    path = PureWindowsPath(posixpath.normpath(name))
    return bool(path.anchor) or ".." in path.parts


def _check_size(size: int, what: str) -> None:
    if size > MAX_FILE_BYTES:
        raise UsageError(f"{what} is over the limit of {MAX_FILE_BYTES:,} bytes. Is it the right file?")
