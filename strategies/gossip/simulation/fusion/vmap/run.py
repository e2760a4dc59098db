"""One forward pass of a network under vmap."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from litflock.strategies.gossip.execution.errors import NotFusable, attempt
from litflock.strategies.gossip.execution.structure import Structure, flatten
from litflock.strategies.gossip.execution.surroundings import no_checkpointing
from litflock.strategies.gossip.simulation.fusion.vmap.padding import Lengths
from litflock.strategies.gossip.simulation.fusion.vmap.rules import FAILED, NodeRandom, NodeRules
from litflock.strategies.gossip.site.torch_internals import quiet_fallback


@dataclass
class Result:
    outputs: list[Tensor]
    structure: Structure
    #: The buffers' new values, by name. Those that were passed in are unchanged.
    buffers: dict[str, Tensor]
    #: The tensors that the network was given.
    names: list[str]
    rules: NodeRules


def run_stacked(
    network: nn.Module,
    tensors: Mapping[str, Tensor],
    inputs: Sequence[Tensor],
    structure: Structure,
    count: int,
    random: NodeRandom,
    lengths: Lengths | None = None,
) -> Result:
    """`tensors` holds `[count, ...]` by name for all that the nodes do not have in common, and so does `inputs`."""
    layers = dict(network.named_modules())
    parameters, buffers = (_own(layers, table, tensors) for table in ("_parameters", "_buffers"))
    copies = {id(tensors[name]): tensors[name].clone() for name in buffers}
    stacks = [tensors[name] for name in parameters] + [copies[id(tensors[name])] for name in buffers]
    on_show = {id(each) for each in (*parameters.values(), *buffers.values())}
    found: dict[str, Any] = {}

    def one_node(_: Tensor, own: list[Tensor], own_inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        named = dict(zip([*parameters, *buffers], own, strict=True))
        args, kwargs = structure.build(own_inputs)
        found["rules"] = rules = NodeRules(count, random, lengths, on_show)
        with rules:
            result = attempt(FAILED, torch.func.functional_call, network, named, args, kwargs, tie_weights=False)
        outputs, found["structure"] = flatten(result, any_object=True)
        return outputs, [named[name] for name in buffers]

    attributes = [dict(vars(layer)) for layer in layers.values()]
    try:
        with quiet_fallback(), no_checkpointing():
            outputs, new = attempt(FAILED, torch.vmap(one_node), torch.empty(count), stacks, list(inputs))
    finally:
        # A branch that the first, real call did not take may have set some.
        was_changed = [_restore(vars(layer), old) for layer, old in zip(layers.values(), attributes, strict=True)]
    if any(was_changed):
        raise NotFusable("the network's forward changes its own attributes")
    return Result(
        outputs, found["structure"], dict(zip(buffers, new, strict=True)), [*parameters, *buffers], found["rules"]
    )


def _own(layers: Mapping[str, nn.Module], table: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The layers' entries that are in `tensors`. A layer that is used twice has one name here."""
    entries = (
        (f"{prefix}.{key}" if prefix else key, each)
        for prefix, layer in layers.items()
        for key, each in getattr(layer, table).items()
    )
    return {name: each for name, each in entries if name in tensors}


def _restore(attributes: dict[str, Any], old: dict[str, Any]) -> bool:
    if len(attributes) == len(old) and all(map(operator.is_, attributes.values(), old.values())):
        return False
    attributes.clear()
    attributes.update(old)
    return True
