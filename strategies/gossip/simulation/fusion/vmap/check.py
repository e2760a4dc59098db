"""Compares a pass under vmap with the plain network, on one node's batch: outputs, gradients and buffers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from litflock.strategies.gossip.execution.errors import attempt
from litflock.strategies.gossip.execution.group import Call, GroupOf
from litflock.strategies.gossip.execution.structure import flatten
from litflock.strategies.gossip.simulation.fusion.vmap.padding import Lengths
from litflock.strategies.gossip.simulation.fusion.vmap.run import run_stacked


def agrees_with_plain(network: nn.Module, call: Call, group_of: GroupOf, lengths: Lengths | None = None) -> bool:
    """It changes nothing of the node's. With `lengths`, the fused pass gets the batch padded, and the plain one not."""
    plain, *twins = (group_of([call]) for _ in range(3))
    leaves = list({id(each): each for each in plain.own.values() if each.requires_grad}.values())
    # The node twice over, and the second is compared, since what mixes the nodes up may spare the first.
    doubled = {id(each): torch.cat([each, each]) for each in plain.own.values()}
    inputs = [
        lengths.padding.stack(place, [each, each], lengths.padded) if lengths else torch.stack([each, each])
        for place, each in enumerate(call.tensors)
    ]
    tensors = {name: doubled[id(each)] for name, each in plain.own.items()}
    fused = run_stacked(network, tensors, inputs, call.structure, 2, lambda row: twins[row].random(0), lengths)

    rows = {id(each): each[0].clone() for each in plain.own.values()}
    named = {name: rows[id(plain.own[name])] for name in fused.names}
    args, kwargs = call.structure.build(call.tensors)
    with plain.random(0):
        result = attempt(
            "the network failed", torch.func.functional_call, network, named, args, kwargs, tie_weights=False
        )
    expected, structure = flatten(result, any_object=True)
    actual = [each[1] for each in fused.outputs]
    if structure != fused.structure:
        return False
    if lengths:
        lengths.padding.output_dims = all_dims = [
            tuple(
                dim
                for dim, sizes in enumerate(zip(got.shape, wanted.shape, strict=False))
                if sizes == (lengths.padded, lengths.own[1])
            )
            for got, wanted in zip(actual, expected, strict=True)
        ]
        actual = [lengths.unpad(1, each, dims) for each, dims in zip(actual, all_dims, strict=True)]

    tolerance = tolerance_for(plain.steps.device, [*network.parameters(), *call.tensors])
    pairs = [*zip(actual, expected, strict=True), *((each[1], named[name]) for name, each in fused.buffers.items())]
    if not all(is_close(got, wanted, tolerance) for got, wanted in pairs):
        return False
    if not leaves:
        return True
    return is_close(gradient_along(actual, leaves), gradient_along(expected, leaves), tolerance)


def gradient_along(outputs: Sequence[Tensor], leaves: Sequence[Tensor], keeps_graph: bool = False) -> Tensor:
    """All gradients as one vector, for fixed directions that are not the same for any two elements."""
    roots = [each for each in outputs if each.requires_grad]
    directions = [
        torch.arange(each.numel(), device=each.device).cos().to(each.dtype).view(each.shape) for each in roots
    ]
    if not roots:
        return torch.zeros(0)
    found = torch.autograd.grad(roots, leaves, directions, keeps_graph, allow_unused=True, materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


def tolerance_for(device: torch.device, tensors: Sequence[Tensor]) -> float:
    """Well above the rounding of the coarsest type in play. Libraries do parts of a float64 network in float32."""
    dtypes = {each.dtype for each in tensors}
    if torch.is_autocast_enabled(device.type) or dtypes & {torch.float16, torch.bfloat16}:
        return 0.1
    # A GPU may multiply float32 as TF32.
    return 1e-5 if torch.float32 not in dtypes else 1e-3 if device.type == "cpu" else 1e-2


def is_close(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return False
    got, wanted = (
        each.detach().to(torch.promote_types(each.dtype, torch.float32)).nan_to_num(0, 0, 0) for each in (got, wanted)
    )
    return bool((got - wanted).norm() <= tolerance * wanted.norm())
