"""Downloads that happen once per host, are checked, and appear only when whole."""

import hashlib
import http.client
import logging
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from litflock.common.atomic import atomic_path
from litflock.common.errors import UsageError
from litflock.common.offline import is_offline

log = logging.getLogger("lightning.pytorch.litflock")
TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Source:
    """A data set's files with their MD5 sums, and the addresses of the folders that serve them."""

    title: str
    mirrors: tuple[str, ...]
    files: dict[str, str]


def fetch(source: Source, folder: Path, *, allowed: bool, advice: str = "") -> None:
    """Download the files that `folder` lacks, or say which files to put there."""
    try:
        if not allowed or is_offline():
            raise OSError("downloads are turned off")
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".download.lock"):
            for name, md5 in source.files.items():
                if not (folder / name).exists():
                    _from_first_mirror(source.mirrors, folder / name, md5)
    except OSError as error:
        raise UsageError(
            f"{source.title} is not in {folder} and was not downloaded ({error}). "
            f"Put {', '.join(source.files)} from {source.mirrors[0]} in that folder{advice}."
        ) from None


def _from_first_mirror(mirrors: Sequence[str], target: Path, md5: str) -> None:
    failure: Exception | None = None
    for mirror in mirrors:
        try:
            return _download(mirror + target.name, target, md5)
        except (OSError, http.client.HTTPException) as error:
            failure = error
    raise OSError(f"{target.name}: {failure}")


def _download(url: str, target: Path, md5: str) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, atomic_path(target) as scratch:
        log.info(f"Downloading {url} to {target.parent}")
        with scratch.open("wb") as file:
            while chunk := response.read(2**20):
                digest.update(chunk)
                file.write(chunk)
        if digest.hexdigest() != md5:
            raise OSError("its checksum is wrong")
