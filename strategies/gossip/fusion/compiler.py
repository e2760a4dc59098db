"""Builds a C kernel with gcc on first use, and keeps it in the user's cache."""

import ctypes
import hashlib
import logging
import os
import platform
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from litflock.common.atomic import atomic_path
from litflock.common.cache import cache_folder

_PATIENCE_SECONDS = 120


@cache
def can_compile() -> bool:
    return os.environ.get("LITFLOCK_KERNELS") != "0" and platform.system() == "Linux" and bool(shutil.which("gcc"))


@cache
def compiled(source: Path, **macros: str | int) -> ctypes.CDLL | None:
    """The library that `source` gives with these macros, or None if it cannot be built here."""
    # Not -march=native: hosts with unlike processors may share one cache.
    wide = ["-mavx2", "-mfma"] if torch.backends.cpu.get_cpu_capability().startswith("AVX") else []
    flags = ["-O2", "-shared", "-fPIC", "-fopenmp", *wide, *(f"-D{name}={value}" for name, value in macros.items())]
    digest = hashlib.sha256(repr((source.read_bytes(), flags, platform.machine())).encode()).hexdigest()
    kept = cache_folder("kernels") / f"{source.stem}-{digest[:20]}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(kept.absolute()))
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, kept.name)
            command = ["gcc", *flags, str(source), "-o", str(built)]
            subprocess.run(command, check=True, capture_output=True, timeout=_PATIENCE_SECONDS)
            with suppress(OSError):
                with atomic_path(kept) as scratch:
                    shutil.copy(built, scratch)
                return ctypes.CDLL(str(kept.absolute()))
            return ctypes.CDLL(str(built))
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip().partition("\n")[0]
        logging.getLogger(__name__).warning(
            f"gcc could not build {source.name} ({said or error}), so torch's slower kernels run instead. "
            "Install gcc 8 or later with the C library's headers, or set LITFLOCK_KERNELS=0."
        )
        return None
