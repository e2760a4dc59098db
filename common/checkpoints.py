"""Checkpoints that are whole or absent, and that run no code when they load."""

import io
import mmap
import os
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any
from weakref import WeakSet

import torch
from lightning_utilities import apply_to_collection
from typing_extensions import override

from litflock.common.atomic import atomic_path
from litflock.common.errors import UsageError
from litflock.common.lightning import PortableCheckpointIO

_LARGE_WRITE_BYTES = 2**16
_scratch_maps: WeakSet[mmap.mmap] = WeakSet()


def load_checkpoint(path: str | os.PathLike[str], *, mmap: bool = False) -> dict[str, Any]:
    """Load a checkpoint onto the CPU with `weights_only=True`."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise UsageError(f"There is no checkpoint at {file}. Check the path.")
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(file):
            raise UsageError(
                f"The checkpoint {file} holds objects beyond tensors and plain values. "
                "If you trust it, allow them with torch.serialization.add_safe_globals."
            ) from error
        raise UsageError(f"The checkpoint {file} is truncated or damaged. Use an earlier one.") from error


def on_cpu(content: Any) -> Any:
    """With its tensors copied to the CPU. A view would take its whole buffer along."""
    return apply_to_collection(content, torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))


def map_scratch_file(file: IO[bytes]) -> mmap.mmap:
    """Memory for tensors that are only to be saved. A save lets go of its pages as soon as it has written them."""
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    if hasattr(memory, "madvise"):
        _scratch_maps.add(memory)
    return memory


class _ReleasingWriter(io.BufferedWriter):
    def write(self, data: Any) -> int:
        written = super().write(data)
        for memory in list(_scratch_maps) if written > _LARGE_WRITE_BYTES else ():
            memory.madvise(mmap.MADV_DONTNEED)
        return written


class AtomicCheckpointIO(PortableCheckpointIO):
    """Write beside the target and rename, so that a kill never costs the last good checkpoint.

    Lightning's own writer goes through the system's temporary folder, and copies where that is another disk.
    """

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if is_remote(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with atomic_path(Path(path).expanduser()) as scratch, _ReleasingWriter(io.FileIO(scratch, "w")) as stream:
            torch.save(checkpoint, stream)

    @override
    def load_checkpoint(
        self, path: Any, map_location: Callable[..., Any] | None = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if is_remote(path) or weights_only is False:
            return super().load_checkpoint(path, weights_only=weights_only is not False)
        return load_checkpoint(path)


def is_remote(path: Any) -> bool:
    return "://" in str(path)
