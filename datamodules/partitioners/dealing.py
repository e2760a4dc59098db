"""Draw shares, turn them into whole counts, and hand out the samples."""

import numpy as np
from numpy.typing import NDArray

from litflock.datamodules.partitioners.inputs import Indices

Weights = NDArray[np.float64]


def log_gamma_draws(random: np.random.RandomState, alpha: float, shape: tuple[int, ...]) -> Weights:
    """Logarithms of Gamma(α) draws, whose softmax is a Dirichlet draw. The draws themselves are 0 at a tiny α."""
    # Gamma(α) = Gamma(α + 1) · U^(1/α). Beyond these bounds the result no longer changes, and would overflow.
    alpha = min(max(alpha, 1e-100), 1e100)
    return np.log(random.standard_gamma(alpha + 1, shape)) - random.standard_exponential(shape) / alpha


def from_logarithms(log_weights: Weights) -> Weights:
    return np.exp(log_weights - log_weights.max(axis=-1, keepdims=True))


def apportion(weights: Weights, total: int) -> Indices:
    """Whole counts that follow the weights of the last axis and add up to `total`."""
    running = weights.cumsum(axis=-1)
    ends = np.rint(running / running[..., -1:] * total).astype(np.int64)
    ends[..., 1:] -= ends[..., :-1].copy()
    return ends


def members_by_class(classes: Indices, random: np.random.RandomState) -> list[Indices]:
    """Each class's samples, shuffled."""
    shuffled = random.permutation(len(classes))
    in_order = shuffled[np.argsort(classes[shuffled], kind="stable")]
    return np.split(in_order, np.bincount(classes).cumsum()[:-1])


def group_by_owner(owners: Indices, nodes: int) -> list[Indices]:
    """Each node's samples, given each sample's node."""
    return np.split(np.argsort(owners, kind="stable"), np.bincount(owners, minlength=nodes).cumsum()[:-1])
