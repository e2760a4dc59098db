"""The average model, and making all nodes equal."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm

from litflock.strategies.gossip.net.channel import Channel, raw_bytes
from litflock.strategies.gossip.site.tensors import NodeTensors

# Combining this many columns at a time bounds the scratch memory.
_COLUMNS = 2**20
_POWER_ITERATIONS = 30


def average(
    tensors: NodeTensors, channel: Channel, weights: Sequence[float] | None = None, may_be_equal: bool = False
) -> None:
    """Fill the last slot with the mean over all nodes. Whole-number buffers come from the first node.

    Args:
        weights: How much each slot counts. By default the nodes count equally.
        may_be_equal: First compare digests of the trained weights, which need not travel if those agree.
    """
    total = weights is not None and sum(channel.all_gather("average", sum(weights)))
    shares = None if weights is None else [weight / total for weight in weights]
    are_equal = may_be_equal and channel.size > 1 and _are_equal(tensors, channel)
    _fill(tensors, channel, slice(-1, None), partial(_mean, channel, shares, tensors.count), are_equal)
    lend_personal(tensors, 0)


def lend_personal(tensors: NodeTensors, slot: int) -> None:
    """The average model has one node's personal layers, since a mean of heads for other labels would mean nothing."""
    if tensors.layout.personal_model:
        tensors.load(tensors.count, {name: tensors.stacks[name][slot] for name in tensors.layout.personal_model})


def spread_first(tensors: NodeTensors, channel: Channel) -> None:
    """Make every slot equal to rank 0's first, personal layers aside, and hold once again what may be."""
    _fill(tensors, channel, slice(None), lambda rows: channel.copy_from_first("average", rows[0].clone()))
    tensors.share_again()
    for name, tensor in tensors.shared.items():
        if channel.size > 1 and name not in tensors.layout.personal:
            tensors.set_shared(name, channel.copy_from_first("average", tensor.detach().clone()))


def spread_average(tensors: NodeTensors) -> None:
    for stack in _common(tensors).values():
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


def _common(tensors: NodeTensors) -> dict[str, Tensor]:
    return {name: stack for name, stack in tensors.differing().items() if name not in tensors.layout.personal_model}


def _are_equal(tensors: NodeTensors, channel: Channel) -> bool:
    tensors.synchronize()
    own = [hashlib.sha256(raw_bytes(row).numpy().data).hexdigest() for row in tensors.x if len(row)]
    return len({digest for each in channel.all_gather("average", own) for digest in each}) == 1


def _mean(channel: Channel, shares: Sequence[float] | None, count: int, slots: Tensor) -> Tensor:
    # Averaging differences from one node keeps a constant exact, and an infinite mask a mask.
    first, rows = channel.copy_from_first("average", slots[0].clone()), slots[:-1]
    if not rows.is_floating_point():
        return first
    wide = first.to(torch.promote_types(first.dtype, torch.float32))
    differences = (rows - wide).masked_fill_(rows == first, 0)
    if len(rows) < count:
        # One row stands for all the nodes of this process.
        differences.mul_(count)
        shares = shares and [sum(shares) / count]
    if shares is None:
        return wide + channel.add_up("average", differences.sum(0)) / len(channel.ranks)
    return wide + channel.add_up("average", differences.mul_(wide.new_tensor(shares)[:, None]).sum(0))


def _fill(
    tensors: NodeTensors, channel: Channel, slots: slice, combine: Callable[[Tensor], Tensor], are_equal: bool = False
) -> None:
    """Set `slots` to what `combine` makes of all slots' rows. One call per dtype keeps the messages few."""
    agree_on_shared(tensors, channel)
    others = _common(tensors)
    flat = others.pop("")
    for columns in flat.split(_COLUMNS, dim=1) if flat.numel() else ():
        columns[slots] = columns[0].clone() if are_equal else combine(columns)
    for name in tensors.layout.personal & others.keys() if channel.size > 1 else ():
        stack = others.pop(name)
        stack[slots] = stack[0].clone()
    for dtype in dict.fromkeys(stack.dtype for stack in others.values() if stack.numel()):
        stacks = [stack for stack in others.values() if stack.dtype == dtype and stack.numel()]
        rows = torch.cat([stack.reshape(len(stack), -1) for stack in stacks], dim=1)
        row = torch.cat([combine(columns) for columns in rows.split(_COLUMNS, dim=1)])
        for stack, part in zip(stacks, row.split([stack[0].numel() for stack in stacks]), strict=True):
            stack[slots] = part.view(stack.shape[1:])
    tensors.restage()


def agree_on_shared(tensors: NodeTensors, channel: Channel) -> None:
    """A tensor that a node of any process has written to is kept per node on all of them."""
    tensors.synchronize()
    if channel.size > 1:
        everywhere = set.intersection(*map(set, channel.all_gather("average", list(tensors.shared))))
        tensors.keep_per_node([name for name in tensors.shared if name not in everywhere])
