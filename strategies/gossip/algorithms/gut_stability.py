"""For which μ GUT is stable. With zero gradients the rule is a linear recurrence in each eigenvector of W."""

import math

import numpy as np


def lookback(momentum: float, nesterov: bool) -> float:
    """The weight b of last step's pull toward the neighbours."""
    return 1 + momentum + (momentum**2 if nesterov else 0)


def is_stable(eigenvalues: np.ndarray, scaling: float, momentum: float, nesterov: bool) -> bool:
    """Whether every root of every eigenvalue's characteristic polynomial lies inside the unit circle."""
    # The mean over nodes follows a recurrence too, whose roots are 1 and β + μ.
    if momentum + scaling >= 1:
        return False
    values = np.unique(np.round(eigenvalues, 12))
    # y = now·x + before·x_prev
    now = 1 - values - scaling * values
    before = scaling * (values - (lookback(momentum, nesterov) - 1) * (values - 1))
    # SGD filters y: (r − 1)(r − β) r + (lead·r − lag)(now·r + before) = 0
    lead, lag = (1 + momentum, momentum) if nesterov else (1, 0)
    companion = np.zeros((len(values), 3, 3), dtype=complex)
    companion[:, 0] = np.stack([1 + momentum - lead * now, lag * now - lead * before - momentum, lag * before], 1)
    companion[:, 1, 0] = companion[:, 2, 1] = 1
    return bool((np.abs(np.linalg.eigvals(companion)) < 1 - 1e-12).all())


def largest_stable_scaling(eigenvalues: np.ndarray, momentum: float, nesterov: bool) -> float:
    """The μ at which GUT turns unstable, or 0 if it is never stable."""
    low, high = 0.0, 1.0
    if is_stable(eigenvalues, low, momentum, nesterov):
        for _ in range(24):
            middle = (low + high) / 2
            low, high = (middle, high) if is_stable(eigenvalues, middle, momentum, nesterov) else (low, middle)
    return low


def stable_averaging_rate(
    eigenvalues: np.ndarray, rate: float, scaling: float, momentum: float, nesterov: bool
) -> float | None:
    """A round γ below `rate`, which the eigenvalues already include, at which this μ is stable."""
    for lower in (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001):
        if lower < rate and is_stable(1 + lower / rate * (eigenvalues - 1), scaling, momentum, nesterov):
            return lower
    return None


def rounded_down(value: float) -> float:
    """To two significant digits."""
    digits = 1 - math.floor(math.log10(value))
    return round(math.floor(value * 10**digits) / 10**digits, digits)
