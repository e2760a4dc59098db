"""A node's part of a fused pass, as the result of its own call of the network."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from litflock.strategies.gossip.execution.group import Call, Pass
from litflock.strategies.gossip.execution.structure import flatten
from litflock.strategies.gossip.site.streams import borrowed_generators, set_torch_state

Gradients = Sequence[Tensor | None]


class _Handover(torch.autograd.Function):
    """Copies of `parts` that depend on the `weights`, as far as autograd can tell."""

    @staticmethod
    def forward(ctx: Any, on_backward: Any, parts: list[Tensor], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.on_backward = on_backward
        return tuple(map(_copy, parts))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.on_backward(gradients)


def result_for(
    done: Pass, row: int, weights: Sequence[Tensor], differentiate: Callable[[Gradients], Gradients | None]
) -> Any:
    """The network's result for one row.

    In a backward pass, `differentiate` gets the gradients of its tensors. It returns those of `weights`, or None to
    leave that to the fused backward pass.
    """
    parts = done.parts(row)
    places = [place for place, output in enumerate(done.outputs) if output.requires_grad]
    gradients = done.gradients
    count = len(parts)

    def on_backward(found: Gradients) -> Gradients:
        by_place = {place: each for place, each in zip(places, found, strict=True) if each is not None}
        if (own := differentiate([by_place.get(place) for place in range(count)])) is not None:
            return own
        gradients[row] = by_place
        return [None] * len(weights)

    linked = iter(_Handover.apply(on_backward, [parts[place] for place in places], *weights) if places else ())
    return done.structure.build([next(linked) if place in places else _copy(part) for place, part in enumerate(parts)])


def recomputed_gradients(
    network: nn.Module,
    call: Call,
    precision: AbstractContextManager[Any],
    device: torch.device,
    weights: Sequence[Tensor],
    gradients: Gradients,
) -> Gradients:
    """For a step that differentiates by itself, as for a gradient penalty: make its call again, for real."""
    wants_graph = torch.is_grad_enabled()
    buffers = [(each, each.clone()) for each in network.buffers()]
    args, kwargs = call.structure.build(call.tensors)
    with borrowed_generators(device), torch.enable_grad(), precision:
        assert call.random is not None
        set_torch_state(call.random, device)
        outputs, _ = flatten(type(network).forward(network, *args, **kwargs), any_object=True)
    roots, found = zip(*(pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None), strict=True)
    own = torch.autograd.grad(roots, weights, found, create_graph=wants_graph, allow_unused=True)
    for buffer, before in buffers:
        if not torch.equal(buffer, before):
            buffer.data.copy_(before)
    return own


def _copy(part: Tensor) -> Tensor:
    """The step may change its result in place."""
    return part.clone(memory_format=torch.contiguous_format)
