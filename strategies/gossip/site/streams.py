"""Each node's random numbers, derived from where the run stands, so that no generator state is ever saved."""

import ctypes
import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litflock.strategies.gossip.site.torch_internals import mps_generator

CPU = torch.device("cpu")


@dataclass(kw_only=True)
class Position:
    """How far a run has come. It is the same on every process, and goes into checkpoints."""

    seed: int
    #: The latest pass over the data that has begun, the batches done in it, and whether it is over.
    epoch: int = -1
    batch: int = 0
    epoch_is_over: bool = True
    #: Batches and optimizer steps done over the whole run.
    batches: int = 0
    steps: int = 0


def node_seed(seed: int, node: int, purpose: str, moment: object) -> int:
    """The seed of one node's stream for one job, such as `"training_step"` at the run's 17th batch."""
    digest = hashlib.blake2b(f"{seed}/{node}/{purpose}/{moment}".encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")


def seed_generators(seed: int, device: torch.device = CPU) -> None:
    """Seed torch, NumPy and `random`. `torch.manual_seed` would visit every kind of device, which is slow."""
    for generator in _generators(device):
        generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def torch_state(device: torch.device) -> list[Tensor]:
    return [generator.get_state() for generator in _generators(device)]


def set_torch_state(states: list[Tensor], device: torch.device) -> None:
    for generator, state in zip(_generators(device), states, strict=True):
        generator.set_state(state)


def numpy_state() -> Any:
    """Only the seed if nothing has been drawn yet, since NumPy takes 40 times as long to copy its state as to seed."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is np.random.MT19937:
        words = (ctypes.c_uint32 * 4).from_address(generator.ctypes.state_address)
        # The Mersenne Twister's seeding formula. The first draw replaces all of these words.
        if all(words[i + 1] == (1812433253 * (words[i] ^ words[i] >> 30) + i + 1) % 2**32 for i in range(3)):
            return words[0]
    return np.random.get_state()


def set_numpy_state(state: Any) -> None:
    if isinstance(state, int):
        np.random.seed(state)
    else:
        np.random.set_state(state)


def drawn_outside_torch() -> Any:
    """Compares unequal once NumPy or `random` has drawn a number."""
    return random.getstate(), pickle.dumps(np.random.get_state())


@contextmanager
def borrowed_generators(device: torch.device = CPU) -> Iterator[None]:
    """Leave the process's own random numbers as they were, whichever nodes it holds."""
    of_torch, of_numpy, of_python = torch_state(device), numpy_state(), random.getstate()
    try:
        yield
    finally:
        set_torch_state(of_torch, device)
        set_numpy_state(of_numpy)
        random.setstate(of_python)


def _generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    if device.type == "mps":
        return [torch.default_generator, mps_generator()]
    return [torch.default_generator]
