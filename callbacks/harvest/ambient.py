"""The process-wide state that two training jobs must not share."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class AmbientState:
    """The random generators of Python, NumPy and torch, and torch's default dtype, of the job that is not running."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._device = device
        own = self._read()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index or 0].manual_seed(seed)
        self._parked = self._read()
        self._write(own)

    def swap(self) -> None:
        """Park the running job's state and bring back the other's."""
        running = self._read()
        self._write(self._parked)
        self._parked = running

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()

    def _read(self) -> tuple[Any, ...]:
        cuda = torch.cuda.get_rng_state(self._device) if self._device.type == "cuda" else None
        return random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda, torch.get_default_dtype()

    def _write(self, state: tuple[Any, ...]) -> None:
        python, numpy, cpu, cuda, dtype = state
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if cuda is not None:
            torch.cuda.set_rng_state(cuda, self._device)
        torch.set_default_dtype(dtype)
