"""Opening a job's key-value store, so that one which is missing or dies gets a sentence and no C++ frames."""

import ctypes
import os
import socket
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from litflock.common.errors import UsageError

_RETRY_SECONDS = 0.1
_ERRORS_ONLY = 2


def open_store(host: str, port: int, is_server: bool, timeout: timedelta) -> dist.TCPStore:
    _hide_warnings_of_torch()
    if is_server or listens(host, port, timeout.total_seconds()):
        with suppress(RuntimeError):
            return dist.TCPStore(host, port, None, is_server, timeout, wait_for_workers=False, multi_tenant=True)
    fix = "Choose a free port" if is_server else "Start rank 0 or `litflock store` there first"
    raise UsageError(f"Cannot {'open' if is_server else 'reach'} the store at {host}:{port}. {fix}.")


def listens(host: str, port: int, seconds: float) -> bool:
    """Wait for the store to come up. torch would wait too, but prints its stack when it gives up."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        with suppress(OSError), socket.create_connection((host, port), left):
            return True
        time.sleep(_RETRY_SECONDS)
    return False


def _hide_warnings_of_torch() -> None:
    """A client logs its stack before it raises. torch reads `TORCH_CPP_LOG_LEVEL` only while it is imported."""
    if "TORCH_CPP_LOG_LEVEL" not in os.environ:
        with suppress(OSError, ValueError, StopIteration):
            library = next((Path(torch.__file__).parent / "lib").glob("libc10.*"))
            ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_log_level").value = _ERRORS_ONLY
