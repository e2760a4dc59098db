"""Lists a tree's image files, once per host however many processes ask."""

import hashlib
import os
import time
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from litflock.common.atomic import atomic_path
from litflock.common.cache import cache_folder
from litflock.common.errors import UsageError

IMAGE_SUFFIXES = (".jpeg", ".jpg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".avif")
LITTER = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"})
FORMAT_VERSION = 1
#: Smaller trees are listed in a few milliseconds.
MIN_CACHED_FILES = 10_000
#: A folder that changed more recently could change again within one tick of its file system's clock.
SETTLED_NS = 2 * 10**9


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """What a folder holds, by name, without the litter of editors and operating systems."""
    try:
        with os.scandir(folder) as listing:
            kept = [entry for entry in listing if not entry.name.startswith(".") and entry.name.lower() not in LITTER]
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from None
    return sorted(kept, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if _is_folder(entry)]


def list_images(root: Path) -> np.ndarray:
    """The images' paths below `root`, sorted, as bytes with `/` between the names.

    One array, because each loader process would end up with its own copy of a million Python strings.
    """
    cache = cache_folder("index") / f"{hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:32]}.npz"
    with ExitStack() as held:
        # The cache only saves time, so a home folder that cannot be written is no error.
        with suppress(OSError, NotImplementedError):
            cache.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(cache.parent / "lock"))
        if (cached := _read_cache(cache, root)) is not None:
            return cached
        started = time.time_ns()
        stamps: dict[str, int] = {}
        files = np.array([os.fsencode(name) for name in _walk(root, "", stamps, ())], dtype=bytes)
        if len(files) >= MIN_CACHED_FILES and max(stamps.values()) < started - SETTLED_NS:
            with suppress(OSError), atomic_path(cache) as scratch, scratch.open("wb") as file:
                folders, times = list(stamps), list(stamps.values())
                np.savez(file, format_version=FORMAT_VERSION, files=files, folders=folders, stamps=times)
        return files


def _walk(root: Path, prefix: str, stamps: dict[str, int], above: tuple[Path, ...]) -> list[str]:
    folder = root / prefix
    if (real := folder.resolve()) in above:
        return []
    listing = entries(folder)
    stamps[prefix] = _stamp(folder)
    files = [prefix + entry.name for entry in listing if _is_image_name(entry) and not entry.is_dir()]
    for entry in listing:
        if _is_folder(entry):
            files += _walk(root, f"{prefix}{entry.name}/", stamps, (*above, real))
    return files


def _is_image_name(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(IMAGE_SUFFIXES)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # Passing over a class whose disk is not mounted would shift every later label.
    if entry.is_symlink() and not _is_image_name(entry) and not Path(entry.path).exists():
        raise UsageError(f"The link {entry.path} leads nowhere. Mount its target, or remove it.")
    return entry.is_dir()


def _stamp(folder: Path) -> int:
    status = folder.stat()
    # tar and rsync set the modification time back, but cannot do so with the change time.
    return max(status.st_mtime_ns, status.st_ctime_ns)


def _read_cache(cache: Path, root: Path) -> np.ndarray | None:
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(cache) as saved:
        if saved["format_version"] == FORMAT_VERSION and all(
            _stamp(root / folder) == stamp for folder, stamp in zip(saved["folders"], saved["stamps"], strict=True)
        ):
            return saved["files"]
    return None
