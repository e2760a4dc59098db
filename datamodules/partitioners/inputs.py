"""The checks that every partitioner makes of its arguments."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litflock.common.errors import UsageError

Indices = NDArray[np.int64]


def class_numbers(labels: Any) -> Indices:
    """Labels of any kind (numbers, names, a tensor) as class numbers from 0, in sorted order."""
    values = np.asarray(labels.detach().cpu() if hasattr(labels, "detach") else labels)
    if values.ndim == 0 or values.size != len(values):
        raise UsageError(f"A partition needs one label per sample, but the labels have the shape {values.shape}.")
    if values.dtype == object:
        values = values.astype(str)
    return np.unique(values.reshape(-1), return_inverse=True)[1].astype(np.int64)


def check_nodes(nodes: int, samples: int | None = None) -> None:
    if not isinstance(nodes, Integral) or nodes < 1:
        raise UsageError(f"nodes must be a whole number of at least 1, not {nodes!r}.")
    if samples is not None and nodes > samples:
        raise UsageError(f"{nodes:,} nodes cannot share {samples:,} training samples. Use fewer nodes or more data.")


def check_alpha(alpha: float) -> None:
    if not isinstance(alpha, Real) or not 0 < alpha < math.inf:
        raise UsageError(f"alpha must be a number above 0, not {alpha!r}. Try 1 for mild skew or 0.01 for extreme.")


def generator(seed: int) -> np.random.RandomState:
    """NumPy keeps this older generator's stream fixed, so a seed means the same partition after an upgrade."""
    if not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise UsageError(f"seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}.")
    return np.random.RandomState(seed)
