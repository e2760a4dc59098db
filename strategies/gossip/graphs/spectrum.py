"""Eigenvalues of mixing matrices, quickly at any size."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, eigs, eigsh

MAX_DENSE_NODES = 2048


def eigenvalues_of_product(matrices: Sequence[csr_array]) -> np.ndarray:
    """The eigenvalues of column-stochastic matrices applied in turn, without the 1 that belongs to the mean.

    Beyond `MAX_DENSE_NODES`, a graph that is not circulant gives only its outermost ones, to about four digits.
    """
    nodes = matrices[0].shape[0]
    if all(map(_is_circulant, matrices)):
        return np.prod([np.fft.fft(matrix[[0]].toarray()[0]) for matrix in matrices], axis=0)[1:]

    def apply(values: np.ndarray) -> np.ndarray:
        for matrix in matrices:
            values = matrix @ values
        return values

    symmetric = len(matrices) == 1 and abs(matrices[0] - matrices[0].T).max() < 1e-12
    if nodes <= MAX_DENSE_NODES:
        values = (np.linalg.eigvalsh if symmetric else np.linalg.eigvals)(apply(np.eye(nodes)))
        return np.delete(values, np.abs(values - 1).argmin())
    start = np.random.RandomState(0).standard_normal(nodes)
    if np.abs(apply(start) - start.mean()).max() < 1e-12:
        return np.zeros(1)
    without_mean = LinearOperator((nodes, nodes), matvec=lambda values: apply(values) - values.mean(), dtype=float)
    solve, which = (eigsh, "BE") if symmetric else (eigs, "LM")
    return solve(without_mean, k=2, which=which, v0=start, ncv=64, tol=1e-4, return_eigenvectors=False)


def _is_circulant(matrix: csr_array) -> bool:
    shifted = np.roll(np.arange(matrix.shape[0]), 1)
    return bool(abs(matrix[shifted][:, shifted] - matrix).max() < 1e-12)
