"""Who talks to whom under the rules that take no graph from the user."""

import numpy as np
from scipy.sparse import csr_array, eye_array

from litflock.strategies.gossip.graphs.topology import Periodic, Topology


class Unlinked(Periodic):
    """No node sends to another. With a server, every round ends in the exact average all the same."""

    def __init__(self, nodes: int, *, has_server: bool) -> None:
        super().__init__("server" if has_server else "none", [eye_array(nodes, format="csr")])
        self._has_server = has_server

    @property
    def spectral_gap(self) -> float:
        return float(self._has_server)


class RandomPairs(Topology):
    """In each round the nodes form fresh pairs, and each pair averages. Of an odd number, one node stays alone."""

    def __init__(self, nodes: int, seed: int, rate: float = 1.0) -> None:
        self.name = "random-pairs"
        self.nodes = nodes
        self.period = None
        self._seed = seed
        self._rate = rate

    def matrix(self, round_index: int) -> csr_array:
        # RandomState's stream is frozen, so hosts with different NumPy versions agree on the pairs.
        random = np.random.RandomState(np.random.SeedSequence([self._seed % 2**64, round_index]).generate_state(4))
        pairs = random.permutation(self.nodes)[: self.nodes // 2 * 2].reshape(-1, 2)
        partner = np.arange(self.nodes)
        partner[pairs] = pairs[:, ::-1]
        own = eye_array(self.nodes, format="csr")
        return csr_array((1 - self._rate / 2) * own + self._rate / 2 * own[partner]).sorted_indices()

    def with_averaging_rate(self, rate: float) -> Topology:
        return RandomPairs(self.nodes, self._seed, self._rate * rate)

    @property
    def spectral_gap(self) -> float:
        """That of the expected matrix."""
        return self._rate * (self.nodes // 2) / (self.nodes - 1) if self.nodes > 1 else 1.0

    @property
    def fingerprint(self) -> str:
        return f"{self.name}-{self.nodes}-{self._seed}-{self._rate}"
