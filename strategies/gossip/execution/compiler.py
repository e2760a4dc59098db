"""Builds a C kernel with gcc on first use, keeps it in the user's cache, and calls it."""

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
from typing import Any

import torch
from torch import Tensor

from litflock.common.atomic import atomic_path
from litflock.common.cache import cache_folder

C_REALS = {torch.float32: "float", torch.float64: "double"}

_FLAGS = ("-O2", "-fno-math-errno", "-fno-trapping-math", "-shared", "-fPIC", "-fopenmp")
_PATIENCE_SECONDS = 120


@cache
def can_compile() -> bool:
    return os.environ.get("LITFLOCK_KERNELS") != "0" and platform.system() == "Linux" and bool(shutil.which("gcc"))


def takes_kernels(*tensors: Any) -> bool:
    """Whether C kernels may take these tensors, if they are on a CPU. It reads only their dtypes."""
    dtype, *others = {tensor.dtype for tensor in tensors}
    return dtype in C_REALS and not others and not torch.is_autocast_enabled("cpu") and can_compile()


def call(function: Any, sizes: tuple[int, ...], *tensors: Tensor | None) -> int:
    """Every kernel takes a struct of the thread count and `sizes`, and then the tensors' addresses."""
    fields = (torch.get_num_threads(), *sizes)
    addresses = [ctypes.c_void_p(None if tensor is None else tensor.data_ptr()) for tensor in tensors]
    return function((ctypes.c_int64 * len(fields))(*fields), *addresses)


@cache
def compiled(source: Path, **macros: str | int) -> ctypes.CDLL | None:
    """The library that `source` gives with these macros, or None if it cannot be built here."""
    # Not -march=native: hosts with unlike processors may share one cache.
    wide = ["-mavx2", "-mfma"] if torch.backends.cpu.get_cpu_capability().startswith("AVX") else []
    flags = [*_FLAGS, *wide, *(f"-D{name}={value}" for name, value in macros.items())]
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
        lines = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip().splitlines()
        said = next((line for line in lines if "error" in line), lines[0] if lines else error)
        logging.getLogger(__name__).warning(
            f"gcc could not build {source.name} ({said}), so torch's slower kernels run instead. "
            "Install gcc 8 or later with the C library's headers, or set LITFLOCK_KERNELS=0."
        )
        return None
