"""Nodes that are one model, and are evaluated on one batch, need one call of the network."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.func import functional_call

from litflock.strategies.gossip.execution.backend import Steps
from litflock.strategies.gossip.execution.errors import NotFusable
from litflock.strategies.gossip.execution.group import Call, GroupOf, Pass
from litflock.strategies.gossip.execution.network import Network
from litflock.strategies.gossip.execution.structure import Structure, flatten
from litflock.strategies.gossip.site.copy_on_write import lazy_copy
from litflock.strategies.gossip.site.entries import same_bits
from litflock.strategies.gossip.site.streams import torch_state

#: Each node that waits holds a copy of the batch.
_GROUP = 8


@dataclass(eq=False)
class _Answer:
    call: Call
    outputs: list[Tensor]
    structure: Structure


class Repeated:
    """A `Method`. Every node's own step still runs, with a copy of the result."""

    name = "repeated"
    is_traced = False

    def __init__(self, network: Network) -> None:
        self._network = network
        #: For the batch under way, the latest call that was really made.
        self._latest: WeakKeyDictionary[Steps, _Answer] = WeakKeyDictionary()

    def group_size(self, call: Call, nodes: int, settings: Hashable, group_of: GroupOf) -> int:
        self._check(group_of([call]).steps)
        return min(nodes, _GROUP)

    def passes(self, calls: Sequence[Call], settings: Hashable, group_of: GroupOf) -> Iterator[Pass]:
        steps = group_of(calls[:1]).steps
        self._check(steps)
        for answer, alike in groupby(calls, lambda call: self._answer(call, steps)):
            group = group_of(list(alike))
            yield group.finish(
                [each.expand(len(group.calls), *each.shape) for each in answer.outputs], answer.structure
            )

    def _check(self, steps: Steps) -> None:
        tensors = steps.nodes.tensors
        # Outside `fit` no parameter is trained.
        have_own_rows = tensors.layout.exchanged and not tensors.is_one_model
        if steps.is_training or have_own_rows or not tensors.agree_on(self._network.prefix):
            raise NotFusable("the nodes train, or are not one model")

    def _answer(self, call: Call, steps: Steps) -> _Answer:
        latest = self._latest.get(steps)
        if latest and latest.call.signature == call.signature and _are_same(latest.call.tensors, call.tensors):
            return latest
        network, own = self._network.current(), replace(call, tensors=[each.clone() for each in call.tensors])
        buffers: Mapping[str, Tensor] = dict(network.named_buffers())
        copies, generators = {name: lazy_copy(each) for name, each in buffers.items()}, torch_state(steps.device)
        result = functional_call(network, copies, *own.structure.build(own.tensors))
        if not (
            _are_same([*buffers.values()], [*copies.values()]) and _are_same(generators, torch_state(steps.device))
        ):
            raise NotFusable("the network writes to a buffer, or draws random numbers")
        self._latest[steps] = _Answer(own, *flatten(result))
        return self._latest[steps]


def _are_same(firsts: Sequence[Tensor], seconds: Sequence[Tensor]) -> bool:
    if [(each.shape, each.dtype) for each in firsts] != [(each.shape, each.dtype) for each in seconds]:
        return False
    flags = list(map(same_bits, firsts, seconds))
    # One answer, so that a GPU is waited for once.
    return not flags or bool(torch.stack([each.to(flags[0].device) for each in flags]).all())
