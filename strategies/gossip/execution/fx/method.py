"""`FusedNetwork` as a method of `FusedForward`."""

from collections.abc import Hashable, Iterator, Sequence

import torch

from litflock.strategies.gossip.execution.errors import NotFusable
from litflock.strategies.gossip.execution.fx.network import FusedNetwork
from litflock.strategies.gossip.execution.group import Call, GroupOf, Pass, split_by
from litflock.strategies.gossip.execution.network import Network
from litflock.strategies.gossip.execution.structure import flatten

_, ONE_ARGUMENT = flatten(((torch.empty(0),), {}))
_, ONE_TENSOR = flatten(torch.empty(0))


class FxMethod:
    name = "fx"
    is_traced = True

    def __init__(self, network: Network) -> None:
        self._network = network
        self._fused: FusedNetwork | None = None

    def group_size(self, call: Call, nodes: int, settings: Hashable, group_of: GroupOf) -> int:
        fused = self._fused_for(call, settings)
        (inputs,) = call.tensors
        return fused.group_size(inputs.expand(nodes, *inputs.shape), torch.is_grad_enabled())

    def passes(self, calls: Sequence[Call], settings: Hashable, group_of: GroupOf) -> Iterator[Pass]:
        for alike in split_by(lambda call: call.signature, calls):
            if len(alike) > 1 or len(calls) == 1:
                fused, group = self._fused_for(alike[0], settings), group_of(alike)
                yield group.finish([fused(group.inputs(0), group.tensors, group.random)], ONE_TENSOR)

    def _fused_for(self, call: Call, settings: Hashable) -> FusedNetwork:
        if call.structure != ONE_ARGUMENT:
            raise NotFusable("the network is not called with exactly one tensor")
        network = self._network.current()
        if self._fused is None:
            self._fused = FusedNetwork(network)
        self._fused.settings = settings
        return self._fused
