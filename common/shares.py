"""Dividing a batch by shares."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real

from litflock.common.errors import UsageError


def checked_shares(shares: object) -> list[float]:
    """Positive numbers in any scale, as shares that sum to 1."""
    values = list(shares) if isinstance(shares, Iterable) else []
    if not values or not all(isinstance(each, Real) and 0 < float(each) < math.inf for each in values):
        raise UsageError(f"shares is {shares!r}, but must be 'auto' or a positive number per rank, as in [0.7, 0.3].")
    return [float(each) / math.fsum(values) for each in values]


def apportion(total: int, shares: Sequence[float]) -> list[int]:
    """Whole parts of `total`, as near to `shares` as can be. None is 0 unless there are more shares than samples."""
    exact = [total * share / sum(shares) for share in shares]
    least = 1 if total >= len(shares) else 0
    parts = [max(least, int(each)) for each in exact]
    places = range(len(parts))
    while sum(parts) < total:
        parts[max(places, key=lambda i: exact[i] - parts[i])] += 1
    while sum(parts) > total:
        parts[min((i for i in places if parts[i] > least), key=lambda i: exact[i] - parts[i])] -= 1
    return parts
