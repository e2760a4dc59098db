"""The average model, and making all nodes equal."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm

from litflock.strategies.gossip.net.group.end import Peers
from litflock.strategies.gossip.site.tensors import NodeTensors

# Combining this many columns at a time bounds the scratch memory.
_COLUMNS = 2**20
_POWER_ITERATIONS = 30


def average(tensors: NodeTensors, peers: Peers, shares: Sequence[float] | None = None) -> None:
    """Fill the last slot with the mean over all nodes. Whole-number buffers come from the first node.

    Args:
        shares: How much each slot counts. Over all processes they sum to 1. By default the nodes count equally.
    """
    _fill(tensors, peers, slice(-1, None), partial(_mean, peers, shares))


def spread_first(tensors: NodeTensors, peers: Peers) -> None:
    """Make every slot equal to rank 0's first, and hold once again what may be."""
    _fill(tensors, peers, slice(None), lambda rows: peers.copy_from_first(rows[0].clone()))
    tensors.share_again()
    for name, tensor in tensors.shared.items():
        if peers.size > 1 and name not in tensors.unsaved:
            tensors.set_shared(name, peers.copy_from_first(tensor.detach().clone()))


def spread_average(tensors: NodeTensors) -> None:
    for stack in tensors.differing().values():
        stack[:-1] = stack[-1]
    tensors.restage()


def spectral_norms(networks: Iterable[nn.Module]) -> list[Callable[[], None]]:
    """For each spectrally normalized weight, the call that fits its singular vectors to the weight on show.

    The mean of the nodes' unit vectors is shorter than 1, so the average's weight would be divided by too little.
    """
    refits: list[Callable[[], None]] = []
    for layer in (layer for network in networks for layer in network.modules()):
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                refits.append(partial(_iterate, [], partial(hook.compute_weight, layer, do_power_iteration=True)))
        steps = layer if isinstance(layer, parametrize.ParametrizationList) else ()
        if norms := [each for each in steps if hasattr(each, "n_power_iterations")]:
            refits.append(partial(_iterate, norms, layer))
    return refits


@torch.no_grad()
def _iterate(norms: list[nn.Module], compute_weight: Callable[[], Tensor]) -> None:
    modes = [norm.training for norm in norms]
    for norm in norms:
        norm.train()
    for _ in range(_POWER_ITERATIONS):
        compute_weight()
    for norm, mode in zip(norms, modes, strict=True):
        norm.train(mode)


def _mean(peers: Peers, shares: Sequence[float] | None, slots: Tensor) -> Tensor:
    # Averaging differences from one node keeps a constant exact, and an infinite mask a mask.
    first, rows = peers.copy_from_first(slots[0].clone()), slots[:-1]
    if not rows.is_floating_point():
        return first
    wide = first.to(torch.promote_types(first.dtype, torch.float32))
    differences = (rows - wide).masked_fill_(rows == first, 0)
    if shares is None:
        return wide + peers.add_up(differences.sum(0)) / len(peers.ranks)
    return wide + peers.add_up(differences.mul_(wide.new_tensor(shares)[:, None]).sum(0))


def _fill(tensors: NodeTensors, peers: Peers, slots: slice, combine: Callable[[Tensor], Tensor]) -> None:
    """Set `slots` to what `combine` makes of all slots' rows. One call per dtype keeps the messages few."""
    agree_on_shared(tensors, peers)
    others = tensors.differing()
    flat = others.pop("")
    for columns in flat.split(_COLUMNS, dim=1) if flat.numel() else ():
        columns[slots] = combine(columns)
    for name in tensors.unsaved & others.keys() if peers.size > 1 else ():
        stack = others.pop(name)
        stack[slots] = stack[0].clone()
    for dtype in dict.fromkeys(stack.dtype for stack in others.values() if stack.numel()):
        stacks = [stack for stack in others.values() if stack.dtype == dtype and stack.numel()]
        rows = torch.cat([stack.reshape(len(stack), -1) for stack in stacks], dim=1)
        row = torch.cat([combine(columns) for columns in rows.split(_COLUMNS, dim=1)])
        for stack, part in zip(stacks, row.split([stack[0].numel() for stack in stacks]), strict=True):
            stack[slots] = part.view(stack.shape[1:])
    tensors.restage()


def agree_on_shared(tensors: NodeTensors, peers: Peers) -> None:
    """A tensor that a node of any process has written to is kept per node on all of them."""
    tensors.synchronize()
    if peers.size > 1:
        everywhere = set.intersection(*map(set, peers.all_gather(list(tensors.shared))))
        tensors.keep_per_node([name for name in tensors.shared if name not in everywhere])
