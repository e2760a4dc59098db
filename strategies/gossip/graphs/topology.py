"""Who sends to whom at each round, and with what weight."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array

from litflock.common.options import checked_integer, checked_number
from litflock.strategies.gossip.graphs.spectrum import eigenvalues_of_product

TOLERANCE = 1e-9
#: The name of the graph that a roster's links make.
ROSTER = "roster"


class Topology(ABC):
    """A graph on `nodes` nodes, as one sparse mixing matrix per round. Every matrix's columns sum to 1.

    >>> from litflock.strategies.gossip.graphs import build_topology
    >>> round(build_topology("torus", 16).spectral_gap, 3)
    0.4
    """

    name: str
    nodes: int
    #: After how many rounds the matrices repeat: 1 for a fixed graph, None for never.
    period: int | None

    @abstractmethod
    def matrix(self, round_index: int) -> csr_array:
        """W in float64, with no stored zeros. `W[i, j]` is the weight that i gives to what j sends it."""

    @abstractmethod
    def with_averaging_rate(self, rate: float) -> "Topology":
        """The same graph with `W ← I + rate (W − I)`."""

    @property
    @abstractmethod
    def spectral_gap(self) -> float:
        """One less the second largest eigenvalue modulus, per round."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Equal for equal matrices, on any machine. A checkpoint is resumed only on its own graph."""

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether every link runs both ways, with one weight."""
        return all(abs(matrix - matrix.T).max() <= TOLERANCE for matrix in self._one_period())

    @cached_property
    def is_doubly_stochastic(self) -> bool:
        return all(np.abs(matrix.sum(axis=1) - 1).max() <= TOLERANCE for matrix in self._one_period())

    @cached_property
    def eigenvalues(self) -> np.ndarray:
        """The eigenvalues of one period's product, without the 1 that belongs to the mean."""
        return eigenvalues_of_product(self._one_period())

    def with_drop_out(self, *, links: float = 0.0, nodes: float = 0.0, seed: int = 0) -> "Topology":
        """The same graph, where in every round each link, and each node, is out with the given probability."""
        links, nodes = checked_number("drop_links", links, 0, 1), checked_number("drop_nodes", nodes, 0, 1)
        return _DropOut(self, links, nodes, checked_integer("seed", seed, 0)) if links or nodes else self

    def __repr__(self) -> str:
        return f"<{self.name} of {self.nodes} nodes>"

    def _one_period(self) -> list[csr_array]:
        return [self.matrix(index) for index in range(self.period or 1)]


class Periodic(Topology):
    """Matrices that are used in turn. A fixed graph has one."""

    def __init__(self, name: str, matrices: Sequence[csr_array]) -> None:
        self._matrices = [_canonical(matrix) for matrix in matrices]
        self.name, self.nodes, self.period = name, matrices[0].shape[0], len(matrices)

    def matrix(self, round_index: int) -> csr_array:
        return self._matrices[round_index % len(self._matrices)]

    def with_averaging_rate(self, rate: float) -> Topology:
        if checked_number("averaging_rate", rate, 0, 1, ends="(]") == 1:
            return self
        return Periodic(self.name, [rate * each + (1 - rate) * eye_array(self.nodes) for each in self._matrices])

    @property
    def spectral_gap(self) -> float:
        modulus = float(np.abs(self.eigenvalues).max(initial=0))
        # A root would blow the rounding error of an exact average up to a visible number.
        return 1.0 if modulus < TOLERANCE else max(0.0, 1 - modulus ** (1 / len(self._matrices)))

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for matrix in self._matrices:
            for part in (matrix.indptr, matrix.indices, np.rint(matrix.data * 1e9)):
                digest.update(part.astype("<i8").tobytes())
        return digest.hexdigest()[:16]


class _DropOut(Topology):
    """A sender keeps the weight of a link that is out, so the sum over all nodes stays as it was."""

    def __init__(self, base: Topology, link_rate: float, node_rate: float, seed: int) -> None:
        self.base, self.link_rate, self.node_rate, self.seed = base, link_rate, node_rate, seed
        self.name, self.nodes, self.period = f"{base.name} with drop-out", base.nodes, None
        self.is_symmetric = self.is_doubly_stochastic = base.is_symmetric

    def matrix(self, round_index: int) -> csr_array:
        whole = self.base.matrix(round_index).tocoo()
        receiver, sender = whole.row.astype(np.int64), whole.col.astype(np.int64)
        # RandomState's stream is frozen, so hosts with different NumPy versions agree on the graph.
        random = np.random.RandomState(np.random.SeedSequence([self.seed, round_index]).generate_state(4))
        awake = random.random_sample(self.nodes) >= self.node_rate
        pair = np.minimum(receiver, sender) * self.nodes + np.maximum(receiver, sender)
        pairs, link = np.unique(pair, return_inverse=True)
        working = random.random_sample(len(pairs)) >= self.link_rate
        kept = working[link] & awake[receiver] & awake[sender]
        returned = np.bincount(sender[~kept], whole.data[~kept], self.nodes).astype(np.float64)
        links = csr_array((whole.data[kept], (receiver[kept], sender[kept])), shape=whole.shape)
        return _canonical(links + diags_array(returned))

    def with_averaging_rate(self, rate: float) -> Topology:
        return _DropOut(self.base.with_averaging_rate(rate), self.link_rate, self.node_rate, self.seed)

    @cached_property
    def spectral_gap(self) -> float:
        """That of the expected matrix."""
        return self.base.with_averaging_rate((1 - self.link_rate) * (1 - self.node_rate) ** 2).spectral_gap

    @property
    def fingerprint(self) -> str:
        return f"{self.base.fingerprint}-{self.link_rate}-{self.node_rate}-{self.seed}"


def _canonical(matrix: csr_array) -> csr_array:
    result = csr_array(matrix, dtype=np.float64, copy=True)
    result.sum_duplicates()
    result.eliminate_zeros()
    return result


def without_drop_out(graph: Topology) -> Topology:
    """The graph whose links drop out, or `graph` itself if none do."""
    return getattr(graph, "base", graph)
