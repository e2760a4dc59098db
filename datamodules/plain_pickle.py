"""Reads pickles of plain values and numeric arrays, and runs nothing that they name."""

import io
import pickle
from typing import Any

import numpy as np

from litflock.common.errors import UsageError


def load_plain(content: bytes, where: str) -> Any:
    """Unpickle `content`, from Python 2 or 3. `where` names the file in errors."""
    try:
        return _PlainUnpickler(io.BytesIO(content), encoding="latin1").load()
    except _Forbidden as error:
        raise UsageError(
            f"{where} names {error}, but may hold only plain arrays, so it was not loaded. Get the original file."
        ) from None
    except Exception as error:
        raise UsageError(f"{where} is cut short or is not a pickle ({error}). Get it again.") from None


class _Forbidden(Exception):
    pass


def _dtype(name: Any, *_: Any) -> np.dtype:
    dtype = np.dtype(name, copy=True)
    if dtype.kind not in "biufSU":
        raise _Forbidden(f"an array of {dtype}")
    return dtype


def _empty_array(*_: Any) -> np.ndarray:
    return np.empty(0, dtype=np.uint8)


def _array_from_buffer(buffer: Any, dtype: np.dtype, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    flat = np.frombuffer(buffer, dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _scalar(dtype: np.dtype, content: bytes | str) -> Any:
    return np.frombuffer(_latin1(content) if isinstance(content, str) else content, dtype).item()


def _latin1(text: str = "", encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


# Stand-ins, so that a file can do no more with these names than NumPy's own pickles do.
_STAND_INS = {
    "numpy.dtype": _dtype,
    "numpy.ndarray": None,
    "numpy.core.multiarray._reconstruct": _empty_array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _array_from_buffer,
    "_codecs.encode": _latin1,
    "__builtin__.bytes": _latin1,
}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if key not in _STAND_INS:
            raise _Forbidden(f"{module}.{name}")
        return _STAND_INS[key]
