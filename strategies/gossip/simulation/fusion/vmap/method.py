"""vmap as a method of `FusedForward`: which calls go into one pass, and how many."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from litflock.strategies.gossip.execution.errors import NotFusable
from litflock.strategies.gossip.execution.group import Call, Group, GroupOf, Pass, even_share, split_by
from litflock.strategies.gossip.execution.network import Network
from litflock.strategies.gossip.execution.settings import Memo
from litflock.strategies.gossip.simulation.fusion.vmap import padding
from litflock.strategies.gossip.simulation.fusion.vmap.check import agrees_with_plain
from litflock.strategies.gossip.simulation.fusion.vmap.padding import Lengths, NotPaddable, Padding
from litflock.strategies.gossip.simulation.fusion.vmap.rules import BranchesDiffer
from litflock.strategies.gossip.simulation.fusion.vmap.run import run_stacked

# The elements of weights and of layers' outputs in one pass. On a CPU, larger groups fall out of the cache.
_KEPT, _KEPT_ON_ACCELERATOR = 14_000_000, 128_000_000
# Weights that the nodes hold once are read once a pass, so the more there are, the larger the group that pays.
_KEPT_PER_SHARED, _KEPT_WITH_SHARED = 2, 64_000_000
# On a CPU, vmap's grouped convolutions are slower than the loop once one node's put out this many elements.
_CONVOLVED = 150_000


@dataclass(kw_only=True)
class _Plan:
    """What is known of one kind of call, under one set of the network's settings."""

    #: One node's elements: of its own weights, and of its layers' outputs for each element of its input.
    weights: int
    linear_outputs: float
    convolution_outputs: float
    shared_weights: int
    is_checked: bool = False
    #: By the call's signature and the tensors to pad. None where padding would change the result.
    paddings: dict[Hashable, Padding | None] = field(default_factory=dict)


class VmapMethod:
    name = "vmap"
    is_traced = False

    def __init__(self, network: Network) -> None:
        self._network = network
        self._plans: Memo[_Plan] = Memo()

    def group_size(self, call: Call, nodes: int, settings: Hashable, group_of: GroupOf) -> int:
        plan = self._plan(call, settings, group_of)
        size = _input_size(call)
        kept = max(1, plan.weights + round(size * (plan.linear_outputs + plan.convolution_outputs)))
        if not all(each.is_cpu for each in call.tensors):
            most = _KEPT_ON_ACCELERATOR // kept
        elif size * plan.convolution_outputs > max(_CONVOLVED, size * plan.linear_outputs):
            return 0
        else:
            most = min(_KEPT + _KEPT_PER_SHARED * plan.shared_weights, _KEPT_WITH_SHARED) // kept
        share = even_share(nodes, most)
        return share if share > 1 else 0

    def passes(self, calls: Sequence[Call], settings: Hashable, group_of: GroupOf) -> Iterator[Pass]:
        for similar in split_by(padding.signature_without_length, calls):
            if len(similar) == 1 < len(calls):
                continue
            plan = self._plan(similar[0], settings, group_of)
            if not plan.is_checked:
                if not agrees_with_plain(self._network.current(), similar[0], group_of):
                    raise NotFusable("the network gives other results under torch.vmap than by itself")
                plan.is_checked = True
            if how := self._padding(plan, similar, group_of):
                with suppress(NotPaddable):
                    for done in self._by_branch(similar, group_of, how):
                        similar = [call for call in similar if call not in done.group.calls]
                        yield done
            for alike in split_by(lambda call: call.signature, similar):
                if len(alike) > 1 or len(calls) == 1:
                    yield from self._by_branch(alike, group_of, None)

    def _plan(self, call: Call, settings: Hashable, group_of: GroupOf) -> _Plan:
        key = settings, call.structure, torch.is_grad_enabled()
        if plan := self._plans.get(key):
            return plan
        network = self._network.current()
        group = group_of([call])
        if any(isinstance(layer, nn.RNNBase) for layer in network.modules()):
            raise NotFusable("the network has a recurrent layer, whose kernel takes one set of weights")
        with torch.no_grad():
            rules = run_stacked(
                network, group.own, [each[None] for each in call.tensors], call.structure, 1, group.random
            ).rules
        size = _input_size(call)
        plan = _Plan(
            weights=sum(each.numel() for each in group.own.values()),
            shared_weights=sum(each[0].numel() for name, each in group.tensors.items() if name not in group.own),
            linear_outputs=rules.linear_outputs / size,
            convolution_outputs=rules.convolution_outputs / size,
        )
        return self._plans.put(key, plan)

    def _padding(self, plan: _Plan, calls: Sequence[Call], group_of: GroupOf) -> Padding | None:
        """How to pad these calls, if they need it and a trial shows that it changes nothing."""
        if not (places := padding.places_to_pad(calls)):
            return None
        longest = max(calls, key=lambda call: call.tensors[places[0]].shape[1])
        key = padding.signature_without_length(longest), places
        if key not in plan.paddings and (length := padding.trial_length(longest, places)):
            network = self._network.current()
            plan.paddings[key] = None
            how = Padding(padding.fills_for(network, longest, places))
            # Half of the trial is padding, so that any effect of it stands out from the rounding.
            kept = length // 2 + 1
            cut = [
                each[:, :kept].contiguous() if place in places else each for place, each in enumerate(longest.tensors)
            ]
            with suppress(NotFusable, NotPaddable):
                if agrees_with_plain(
                    network, replace(longest, tensors=cut), group_of, Lengths(how, [kept] * 2, length, True)
                ):
                    plan.paddings[key] = how
        return plan.paddings.get(key)

    def _by_branch(self, calls: Sequence[Call], group_of: GroupOf, how: Padding | None) -> Iterator[Pass]:
        """Where nodes take different sides of an `if`, as on whether a mask hides anything, each side gets a pass."""
        try:
            done = self._pass(group_of(calls), how)
        except BranchesDiffer as differ:
            sides = split_by(dict(zip(calls, differ.answers, strict=True)).get, calls)
        else:
            yield done
            return
        for side in sides:
            if len(side) > 1:
                yield from self._by_branch(side, group_of, how)

    def _pass(self, group: Group, how: Padding | None) -> Pass:
        calls = group.calls
        lengths = None
        columns = list(zip(*(call.tensors for call in calls), strict=True))
        if how is None:
            inputs = [group.inputs(place) for place in range(len(columns))]
        else:
            lengths = Lengths(how, own := how.lengths_of(calls), max(own))
            inputs = [how.stack(place, column, lengths.padded) for place, column in enumerate(columns)]
        result = run_stacked(
            self._network.current(), group.own, inputs, calls[0].structure, len(calls), group.random, lengths
        )
        if any(each.shape != group.own[name].shape for name, each in result.buffers.items()):
            raise NotFusable("the network's forward changes the shape of a buffer")
        group.refuse_shared_writes()
        if result.buffers:
            with torch.no_grad():
                torch._foreach_copy_([group.own[name] for name in result.buffers], list(result.buffers.values()))
        done = group.finish(result.outputs, result.structure)
        if lengths is not None:
            done.unpad = lambda row, place, part: lengths.unpad(row, part, lengths.padding.output_dims[place])
        return done


def _input_size(call: Call) -> int:
    return max(1, max((each.numel() for each in call.tensors), default=0))
