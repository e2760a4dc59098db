"""Batches under differential privacy, whose accounts hold only while nobody can tell which records a step used."""

import hashlib
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, kw_only=True)
class PrivateSampling:
    """Draws from a secret that stays in this process. No optimizer step gets a record twice."""

    secret: int = field(repr=False)
    #: Whether each record joins each batch independently. Otherwise the records are shuffled.
    is_poisson: bool

    def generator(self, node: int, purpose: str, moment: object) -> np.random.Generator:
        digest = hashlib.blake2b(f"{self.secret}/{node}/{purpose}/{moment}".encode()).digest()
        return np.random.default_rng(int.from_bytes(digest, "little"))

    def seed(self, node: int, purpose: str, moment: object) -> int:
        return int(self.generator(node, purpose, moment).integers(2**32))


def poisson_batches(generator: np.random.Generator, records: int, rate: float, count: int) -> list[list[int]]:
    sizes = generator.binomial(records, rate, count)
    return [generator.choice(records, size, replace=False).tolist() for size in sizes]


def batches_of(order: np.ndarray, size: int) -> list[list[int]]:
    return [order[start : start + size].tolist() for start in range(0, len(order), size)]


def batches_in_laps(
    generator: np.random.Generator, records: int, size: int, accumulated: int, count: int
) -> list[list[int]]:
    """For a shard that starts over within an epoch. A lap ends with a whole step, so that no step spans two."""
    batches: list[list[int]] = []
    while len(batches) < count:
        order = generator.permutation(records)
        if records < size * accumulated:
            batches += [part.tolist() for part in np.array_split(order, accumulated)]
        else:
            batches += batches_of(order[: records - records % (size * accumulated)], size)
    return batches[:count]
