"""Hyperparameters that a checkpoint can hold and still load with `weights_only=True`."""

import os
from collections.abc import MutableMapping
from typing import Any

import numpy as np


def make_plain(settings: MutableMapping[str, Any]) -> None:
    """Turn paths and NumPy's numbers into Python's own, in place, and drop functions and classes."""
    for name, value in list(settings.items()):
        if isinstance(value, np.generic):
            settings[name] = value.item()
        elif isinstance(value, os.PathLike):
            settings[name] = os.fspath(value)
        elif callable(value):
            del settings[name]
