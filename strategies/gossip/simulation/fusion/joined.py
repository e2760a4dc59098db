"""Nodes that are one model train it on their joined batches, in one plain pass."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from litflock.strategies.gossip.execution.backend import Steps
from litflock.strategies.gossip.execution.errors import NotFusable
from litflock.strategies.gossip.execution.fx.method import ONE_ARGUMENT, ONE_TENSOR
from litflock.strategies.gossip.execution.group import Call, Group, GroupOf, Pass, split_by
from litflock.strategies.gossip.execution.lockstep.joining import Joinable, call_joined
from litflock.strategies.gossip.execution.network import Network


class Joined:
    """A `Method`."""

    name = "joined"
    is_traced = True

    def __init__(self, network: Network) -> None:
        self._network = network
        self._joinable = Joinable(network)
        #: The channels of each BatchNorm whose statistics the latest pass has pooled.
        self.pooled: list[int] = []

    def group_size(self, call: Call, nodes: int, settings: Hashable, group_of: GroupOf) -> int:
        self._check(call, group_of([call]).steps)
        return nodes

    def _check(self, call: Call, steps: Steps) -> None:
        tensors = steps.nodes.tensors
        if not (tensors.is_one_model and steps.is_training) or steps.nodes.need_own_gradients:
            raise NotFusable("the nodes need their own weights or gradients")
        if call.structure != ONE_ARGUMENT:
            raise NotFusable("the network is not called with exactly one tensor")
        self._joinable.check(call.tensors[0], tensors)

    def passes(self, calls: Sequence[Call], settings: Hashable, group_of: GroupOf) -> Iterator[Pass]:
        steps = group_of(calls[:1]).steps
        self._check(calls[0], steps)
        called, tensors = self._network.called, steps.nodes.tensors
        self.pooled = []
        for alike in split_by(lambda call: call.signature, calls):
            group = _JoinedGroup(steps, alike, tensors.stacks, self._network.prefix)
            shares = [tensors.shares[call.slot] for call in alike]
            inputs = [call.tensors[0] for call in alike]
            joined = call_joined(
                partial(type(called).forward, called),
                inputs,
                shares,
                random_of=group.random,
                note_sum=self.pooled.append,
            )
            yield group.finish([_Weighted.apply(joined.unflatten(0, (len(alike), -1)), shares)], ONE_TENSOR)


class _JoinedGroup(Group):
    @override
    def backward(self, roots: Sequence[Tensor], gradients: Any, rows: Sequence[int], again: bool = False) -> None:
        tensors = self.steps.nodes.tensors
        if weights := {name: tensors.layout.exchanged[name] for name in self._leaves}:
            with self.steps.fused_backward(roots[0]):
                found = torch.autograd.grad(roots, list(weights.values()), gradients, again, allow_unused=True)
                by_name = zip(weights, found, strict=True)
                tensors.add_mean_gradient({name: each for name, each in by_name if each is not None})


class _Weighted(torch.autograd.Function):
    """Each node's rows of the result send their gradient back in proportion to its share."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, shares: list[float]) -> Tensor:
        ctx.shares = shares
        return outputs.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if len(set(ctx.shares)) == 1:
            return gradient * ctx.shares[0], None
        shares = torch.tensor(ctx.shares, dtype=gradient.dtype, device="cpu").to(gradient.device, non_blocking=True)
        return gradient * shares.view(-1, *[1] * (gradient.dim() - 1)), None
