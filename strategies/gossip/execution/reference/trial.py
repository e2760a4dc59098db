"""Runs a part of the network on noise, to see that the reference's rows and the samples' do not touch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from litflock.strategies.gossip.execution.reference.survey import is_norm, tensors_in
from litflock.strategies.gossip.execution.settings import has_hook
from litflock.strategies.gossip.site.streams import set_torch_state, torch_state

#: The rows of a trial's batch.
SAMPLES = 3


@torch.no_grad()
def objection(part: nn.Module, call: Callable[[Tensor], Any], noise: Tensor, rows: int) -> str | None:
    """`call` runs `part` with its reference of so many `rows`. `noise` has two batches. It leaves no trace."""
    for name, layer in list(part.named_modules())[1:]:
        # Such a hook of torch's computes a weight, and reads no rows.
        hooks = [*layer._forward_hooks.values(), *layer._forward_pre_hooks.values()]
        if has_hook(layer) and any(not type(hook).__module__.startswith("torch.nn.utils") for hook in hooks):
            return f"{name} has a hook, which would see the reference's rows. Return what it reads from the network"
    first, second = noise[:SAMPLES], torch.cat([noise[:1], 3 * noise[SAMPLES + 1 :]])
    results = []
    for batch in first, second:
        with _without_trace(part, noise.device):
            try:
                outputs = tensors_in(call(batch.clone()))
            except Exception as error:
                return f"it fails on a batch of another size, with a {type(error).__name__}. Let it take any size"
            for name, layer in part.named_modules():
                kept = tensors_in([value for key, value in vars(layer).items() if not key.endswith("_parameters")])
                if any(each.shape[:1] == (rows + SAMPLES,) and not _is_buffer(each, layer) for each in kept):
                    return f"{name or 'it'} keeps a batch's values in an attribute. Return them instead"
            if not outputs or any(each.shape[:1] != (SAMPLES,) for each in outputs):
                return "its result is not made of tensors with a row for each sample. Return only those"
            results.append(([each[0] for each in outputs], {name: each.clone() for name, each in part.named_buffers()}))
    (outputs, buffers), (other_outputs, other_buffers) = results
    for name, value in buffers.items():
        if _differ(value, other_buffers[name]) and not is_norm(part.get_submodule(name.rpartition(".")[0])):
            return f"it writes to {name}, which would take the reference for data. Write it outside the network"
    if any(map(_differ, [*outputs, *buffers.values()], [*other_outputs, *other_buffers.values()])):
        return "it does not keep its samples apart along the first dimension. Mix them outside the network"
    return None


@torch.no_grad()
def offsets(part: nn.Module, call: Callable[[], Any], trained: Mapping[str, Any]) -> dict[str, Tensor]:
    """For each trained layer, what turns the reference's statistics into its running ones. See `ReferenceNorm`.

    `call` runs `part` on the reference alone. The network then starts as the function that it was.
    """
    found = {}

    def measure(name: str, layer: Any, args: tuple[Tensor, ...]) -> None:
        values = args[0].transpose(0, 1).flatten(1).to(torch.promote_types(layer.running_var.dtype, torch.float32))
        variance, mean = torch.var_mean(values, dim=1, correction=0)
        # A factor above 1 would magnify whatever happens in a channel that noise hardly stirs.
        factor = (layer.running_var / variance).nan_to_num(1.0).clamp(max=1)
        found[name] = torch.stack([layer.running_mean - mean, factor, (layer.running_var - variance).clamp(min=0)])

    with _without_trace(part, next(iter(trained.values())).running_var.device), ExitStack() as hooks:
        for name, layer in trained.items():
            layer.training = False
            hooks.enter_context(layer.register_forward_pre_hook(partial(measure, name)))
        call()
    return found


@contextmanager
def _without_trace(part: nn.Module, device: torch.device) -> Iterator[None]:
    attributes = [(vars(layer), dict(vars(layer))) for layer in part.modules()]
    attributes += [(layer._buffers, dict(layer._buffers)) for layer in part.modules()]
    buffers = [(each, each.clone()) for each in part.buffers()]
    generators = torch_state(device)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        set_torch_state(generators, device)
        for table, before in attributes:
            table.clear()
            table.update(before)
        for buffer, value in buffers:
            if not torch.equal(buffer, value):
                buffer.copy_(value)


def _is_buffer(tensor: Tensor, layer: nn.Module) -> bool:
    return any(tensor is each for each in layer._buffers.values())


def _differ(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape:
        return True
    # A GPU's kernels need not round alike twice.
    return bool((one.float() - other.float()).norm() > 1e-3 * one.float().norm())
