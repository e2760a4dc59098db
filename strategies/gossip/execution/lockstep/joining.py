"""Whether one call of the network on the nodes' joined batches gives what their own calls would."""

import torch
from torch import Tensor, nn

from litflock.strategies.gossip.execution.errors import NotFusable, attempt
from litflock.strategies.gossip.execution.fx.operations import name_of
from litflock.strategies.gossip.execution.fx.program import Program
from litflock.strategies.gossip.execution.fx.tracing import trace
from litflock.strategies.gossip.execution.network import Network
from litflock.strategies.gossip.execution.settings import Memo

_PROBE_ROWS = 2


class Joinable:
    """It holds for a network that fx can follow, and that keeps its samples apart along the first dimension."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._known: Memo[bool] = Memo()

    def check(self, first: Tensor, second: Tensor) -> None:
        """Raises `NotFusable` if it does not. The arguments are two nodes' inputs."""
        key = self._network.settings(), first.dim()
        if not self._known.get(key):
            _probe(self._network.current(), first[:_PROBE_ROWS].detach(), second[:_PROBE_ROWS].detach())
            self._known.put(key, True)


def _probe(network: nn.Module, first: Tensor, second: Tensor) -> None:
    Program(network)
    copy, graph = trace(network)
    if any(name_of(node) == "stochastic_depth" for node in graph.nodes):
        raise NotFusable("the network uses stochastic depth")
    reason = "the network does not keep its samples apart along the first dimension"
    with torch.no_grad():
        inputs = torch.cat([first, second]), first.clone(), second.clone()
        joined, *apart = (attempt(reason, copy.eval(), each) for each in inputs)
    if not joined.dim() or [len(each) for each in apart] != [len(first), len(second)]:
        raise NotFusable(reason)
    expected = attempt(reason, torch.cat, apart).float()
    # Kernels round differently for another batch size, most of all in 16 bits.
    if joined.shape != expected.shape or not (joined - expected).norm() <= 0.02 * expected.norm():
        raise NotFusable(reason)
