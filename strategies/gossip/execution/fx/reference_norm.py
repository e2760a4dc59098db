"""BatchNorm whose statistics come from the leading rows alone, with the gradient flowing through them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


@dataclass(frozen=True, eq=False, slots=True)
class ReferenceNorm:
    """The layer normalizes by `mean + shift` and `variance * factor + floor`, of its first `rows` rows."""

    rows: int
    #: [3, channels] The shift, the factor and the floor of a layer that was trained before it had a reference.
    offsets: Tensor | None = None


def normalized(
    input: Tensor, reference: ReferenceNorm, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the mean and variance that it was normalized by. This is the definition."""
    rows = input[: reference.rows].to(torch.promote_types(input.dtype, torch.float32))
    others, per_channel = (0, *range(2, input.dim())), (-1, *[1] * (input.dim() - 2))
    mean = rows.mean(others)
    variance = (rows - mean.view(per_channel)).square().mean(others)
    if reference.offsets is not None:
        shift, factor, floor = reference.offsets.to(mean)
        mean, variance = mean + shift, variance * factor + floor
    scale = (variance + eps).rsqrt()
    scale = scale if weight is None else scale * weight
    offset = -mean * scale if bias is None else bias - mean * scale
    return torch.addcmul(offset.view(per_channel), input, scale.view(per_channel)).to(input.dtype), mean, variance


def fused(
    input: Tensor, reference: ReferenceNorm, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`normalized` in fewer passes, for the channels of many nodes side by side."""
    channels = input.shape[1]
    dtype = torch.promote_types(input.dtype, torch.float32)
    weight = input.new_ones(channels, dtype=dtype) if weight is None else weight.to(dtype)
    bias = torch.zeros_like(weight) if bias is None else bias.to(dtype)
    offsets = reference.offsets
    offsets = None if offsets is None else offsets.to(weight).repeat(1, channels // offsets.shape[1])
    return _Normalize.apply(input, weight, bias, reference.rows, offsets, eps)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, rows: int, offsets: Tensor | None, eps: float
    ) -> Any:
        centre, variance = torch.batch_norm_update_stats(input[:rows].to(weight.dtype), None, None, 0.0)
        mean, ctx.factor, ctx.rows, ctx.eps = centre, 1, rows, eps
        if offsets is not None:
            shift, ctx.factor, floor = offsets
            mean, variance = centre + shift, variance * ctx.factor + floor
        ctx.save_for_backward(input, weight, centre, mean, variance)
        ctx.mark_non_differentiable(mean, variance)
        return torch.native_batch_norm(input, weight, bias, mean, variance, False, 0.0, eps)[0], mean, variance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, *_: Any) -> Any:
        input, weight, centre, mean, variance = ctx.saved_tensors
        if gradient.stride() != input.stride():
            gradient = torch.empty_like(input).copy_(gradient)
        inverse = (variance + ctx.eps).rsqrt()
        for_input, for_weight, for_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, input, weight, mean, variance, mean, inverse, False, ctx.eps, [True] * 3
        )
        rows, per_channel = input[: ctx.rows], (-1, *[1] * (input.dim() - 2))
        scale = weight * inverse / (rows.numel() // len(weight))
        slope = -for_weight * scale * inverse * ctx.factor
        constant = -for_bias * scale - slope * centre
        for_input[: ctx.rows].addcmul_(rows, slope.view(per_channel)).add_(constant.view(per_channel))
        return for_input, for_weight, for_bias, None, None, None
