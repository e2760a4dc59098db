"""One call of the network on the nodes' joined batches, and whether that gives what their own calls would."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litflock.strategies.gossip.execution.errors import NotFusable, attempt
from litflock.strategies.gossip.execution.fx.operations import name_of
from litflock.strategies.gossip.execution.fx.program import Program
from litflock.strategies.gossip.execution.fx.tracing import trace
from litflock.strategies.gossip.execution.lockstep.batch_norm import BatchNormCall
from litflock.strategies.gossip.execution.lockstep.intercepting import Intercepting
from litflock.strategies.gossip.execution.network import Network
from litflock.strategies.gossip.execution.settings import Memo
from litflock.strategies.gossip.site.tensors import NodeTensors

_PROBE_ROWS = 2
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)


def call_joined(
    network: Callable[[Tensor], Tensor],
    inputs: Sequence[Tensor],
    shares: Sequence[float],
    *,
    random_of: Callable[[int], AbstractContextManager[None]],
    note_sum: Callable[[int], None],
    add_up: Callable[[BatchNormCall, Tensor], Tensor] | None = None,
) -> Tensor:
    """The result for all `inputs`, one after the other.

    Args:
        shares: How much each input counts in BatchNorm's statistics.
        random_of: Gives the context in which torch's generators are those of an input's node.
        note_sum: Gets the channels of each layer whose statistics are pooled.
        add_up: Sums those over the processes, if there are others.
    """
    sizes = list(map(len, inputs))

    def normalize(real: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        call = BatchNormCall(*args, **kwargs)
        if call.training:
            note_sum(call.channels)
        if not call.training or (add_up is None and len(set(shares)) == 1):
            return real(*args, **kwargs)
        of_rows = torch.tensor(shares, dtype=torch.float64, device="cpu").repeat_interleave(torch.tensor(sizes))
        return call.pooled(of_rows, partial(add_up, call) if add_up else lambda sums: sums)

    def drop(real: Callable[..., Tensor], input: Tensor, **options: Any) -> Tensor:
        """Each node draws its own mask, so that the result does not depend on which process holds it."""
        if not options["training"] or len(input) != sum(sizes):
            return real(input, **options)
        masks = torch.ones_like(input)
        for row, mask in enumerate(masks.split(sizes)):
            with random_of(row):
                mask.copy_(real(mask.clone(), **options))
        return input.mul_(masks) if options["inplace"] else input * masks

    with Intercepting({F.batch_norm: normalize, **dict.fromkeys(_DROPOUTS, drop)}):
        return network(torch.cat(list(inputs)))


class Joinable:
    """It holds for a network that fx can follow, and that keeps its samples apart along the first dimension."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._known: Memo[bool] = Memo()

    def check(self, inputs: Tensor, tensors: NodeTensors) -> None:
        """Raises `NotFusable` if it does not. `inputs` is one node's."""
        if not inputs.dim():
            raise NotFusable("the network takes a single number")
        key = self._network.settings(), inputs.dim()
        if not self._known.get(key):
            first = inputs[:_PROBE_ROWS].detach()
            _probe(self._network.current(), first, first / 2 if first.is_floating_point() else first.roll(1, -1) // 2)
            self._known.put(key, True)
        # The other buffers are made equal after each batch.
        if not tensors.agree_on(self._network.prefix, tensors.layout.personal | tensors.layout.frozen.keys(), False):
            raise NotFusable("the network has buffers or frozen weights that differ between nodes")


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
