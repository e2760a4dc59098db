"""The norms, with each node's own statistics."""

from collections.abc import Callable, MutableMapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from litflock.common.evonorm import EvoNorm
from litflock.strategies.gossip.execution.errors import NotFusable
from litflock.strategies.gossip.execution.fx import group_statistics, reference_norm
from litflock.strategies.gossip.execution.fx.evonorm import evonorm
from litflock.strategies.gossip.execution.fx.layouts import fold, unfold

# A layer's stacked parameters and buffers by their own names. A rule replaces the buffers that it updates.
State = MutableMapping[str, Tensor]


def _channels(stacked: Tensor) -> Tensor:
    return fold(stacked) if stacked.dim() == 5 else stacked.transpose(0, 1).flatten(1, 2)


def _flat(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.flatten().contiguous()


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    nodes, channels = len(input), _channels(input)
    if input.shape[2] % num_groups:
        raise NotFusable(f"GroupNorm cannot split {input.shape[2]} channels into {num_groups} groups")
    if channels.dim() == 4 and group_statistics.suits(channels):
        weight = channels.new_ones(channels.shape[1]) if weight is None else weight.flatten()
        bias = torch.zeros_like(weight) if bias is None else bias.flatten()
        return unfold(group_statistics.GroupNorm.apply(channels, weight, bias, nodes * num_groups, eps), nodes)
    return unfold(F.group_norm(channels, nodes * num_groups, _flat(weight), _flat(bias), eps), nodes)


def layer_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    output = normalized = F.layer_norm(input, normalized_shape, None, None, eps)
    shape = (len(input), *[1] * (input.dim() - 1 - len(normalized_shape)), *normalized_shape)
    if weight is not None:
        output = output * weight.reshape(shape)
    if bias is not None:
        output = output + bias.reshape(shape)
    return output.to(normalized.dtype)


def _batch_norm(layer: Any, state: State, input: Tensor) -> Tensor:
    nodes, momentum = len(input), layer.momentum
    updates = layer.training and layer.track_running_stats
    mean = variance = None
    before = {key: state[key] for key in ("running_mean", "running_var") if key in state}
    if "running_mean" in state and (updates or not layer.training):
        mean, variance = state["running_mean"].flatten().clone(), state["running_var"].flatten().clone()
        if updates:
            state["running_mean"], state["running_var"] = mean.view(nodes, -1), variance.view(nodes, -1)
    if updates and "num_batches_tracked" in state:
        counts = state["num_batches_tracked"] = state["num_batches_tracked"] + 1
        if momentum is None:
            # A cumulative average. The kernel leaves this batch's statistics, and they are weighed in below.
            momentum = 1.0
    weight, bias = _flat(state.get("weight")), _flat(state.get("bias"))
    from_batch = layer.training or mean is None
    output = F.batch_norm(_channels(input), mean, variance, weight, bias, from_batch, momentum or 0.0, layer.eps)
    if updates and layer.momentum is None and "num_batches_tracked" in state:
        for key, old in before.items():
            state[key] = old.lerp(state[key], 1 / counts[:, None].to(old.dtype))
    return unfold(output, nodes)


def _reference_norm(layer: Any, state: State, input: Tensor) -> Tensor:
    if not layer.training:
        return _batch_norm(layer, state, input)
    if layer.reference_norm is None:
        raise NotFusable("a BatchNorm layer has no reference rows")
    weight, bias = _flat(state.get("weight")), _flat(state.get("bias"))
    output, mean, variance = reference_norm.fused(_channels(input), layer.reference_norm, weight, bias, layer.eps)
    state["running_mean"], state["running_var"] = mean.view(len(input), -1), variance.view(len(input), -1)
    state["num_batches_tracked"] = state["num_batches_tracked"] + 1
    return unfold(output, len(input))


def _instance_norm(layer: Any, state: State, input: Tensor) -> Tensor:
    if layer.track_running_stats or input.dim() != (4 if isinstance(layer, nn.InstanceNorm1d) else 5):
        raise NotFusable("an InstanceNorm layer tracks running statistics, or its input has no batch dimension")
    return group_norm(input, input.shape[2], state.get("weight"), state.get("bias"), layer.eps)


def _evonorm(layer: Any, state: State, input: Tensor) -> Tensor:
    nodes = len(input)
    weight, bias, slope = state["weight"].flatten(), state["bias"].flatten(), _flat(state.get("slope"))
    return unfold(evonorm(fold(input), weight, bias, slope, nodes * layer.groups, layer.eps), nodes)


_LAYERS: dict[tuple[type[nn.Module], ...], Callable[[Any, State, Tensor], Tensor]] = {
    (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d): _batch_norm,
    (nn.InstanceNorm1d, nn.InstanceNorm2d): _instance_norm,
    (EvoNorm,): _evonorm,
}


def layer_rule(layer: nn.Module) -> Callable[[Any, State, Tensor], Tensor] | None:
    """The rule for a layer that is fused whole. All other layers are traced down to their functions."""
    if parametrize.is_parametrized(layer):
        return None
    if hasattr(type(layer), "reference_norm"):
        return _reference_norm
    for kinds, rule in _LAYERS.items():
        if isinstance(layer, kinds) and type(layer).forward is kinds[0].forward and "forward" not in vars(layer):
            return rule
    return None
