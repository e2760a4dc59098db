"""A convolution and the max-pooling after it, as one step. With torch's kernels they take most of LeNet-5's time."""

import ctypes
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from litflock.strategies.gossip.execution.compiler import C_REALS, call, compiled, takes_kernels
from litflock.strategies.gossip.execution.fx.convolution import add_bias, conv2d
from litflock.strategies.gossip.execution.fx.layouts import pair
from litflock.strategies.gossip.execution.fx.pooling import is_halving, max_pool2d

_SOURCE = Path(__file__).with_suffix(".c")
# Wider layers fill the vector lanes of torch's own kernels.
_MOST_CHANNELS, _MOST_FILTERS, _WIDEST_KERNEL = 16, 32, 7
# The kernel keeps a padded image on the stack.
_LARGEST_IMAGE = 2**15
#: Images per task.
_CHUNK = 16


def postponed(*arguments: Any) -> tuple[Any, ...]:
    """The rule of a convolution whose work is left to `pooled_conv2d`."""
    return arguments


def pooled_conv2d(convolution: tuple[Any, ...], *args: Any, **kwargs: Any) -> Tensor:
    input, weight, bias, *geometry = convolution
    if input.is_cpu and input.dim() == 5 and is_halving(*args, **kwargs) and has_kernel(input, weight, *geometry):
        real, whole = C_REALS[input.dtype], f"int{8 * input.dtype.itemsize}_t"
        sizes = dict(zip(("FILTERS", "CHANNELS", "KERNEL_HEIGHT", "KERNEL_WIDTH"), weight.shape[1:], strict=True))
        if library := compiled(_SOURCE, REAL=real, WHOLE=whole, CHUNK=_CHUNK, **sizes):
            bias = None if bias is None else bias.to(input.dtype)
            return _PooledConvolution.apply(input, weight, bias, pair(geometry[1]), library)
    # The bias commutes with the pooling, and oneDNN sums its gradient slowly for narrow groups.
    pooled = max_pool2d(conv2d(input, weight, None, *geometry), *args, **kwargs)
    return pooled if bias is None else add_bias(pooled, bias)


def has_kernel(input: Any, weight: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> bool:
    """Whether the C kernel takes a convolution on a CPU. Of `input` and `weight` it reads the shape and dtype."""
    if isinstance(padding, str) or not pair(stride) == pair(dilation) == (1, 1) or groups != 1:
        return False
    filters, channels, *kernel = weight.shape[-4:]
    padded = [size + 2 * margin for size, margin in zip(input.shape[-2:], pair(padding), strict=True)]
    return (
        0 < input.shape[-3] == channels <= _MOST_CHANNELS
        and 0 < filters <= _MOST_FILTERS
        and all(0 < width <= min(_WIDEST_KERNEL, size - 1) for width, size in zip(kernel, padded, strict=True))
        and min(pair(padding)) >= 0
        and channels * math.prod(padded) <= _LARGEST_IMAGE
        and takes_kernels(input, weight)
    )


class _PooledConvolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int], library: ctypes.CDLL
    ) -> Tensor:
        nodes, batch, _, *image = input.shape
        margins = zip(image, padding, weight.shape[3:], strict=True)
        pooled = [(size + 2 * margin - width + 1) // 2 for size, margin, width in margins]
        output = input.new_empty(nodes, batch, weight.shape[1], *pooled)
        places = torch.empty_like(output, dtype=torch.uint8)
        weight = weight.contiguous()
        ctx.sizes, ctx.library = (nodes, batch, *image, *padding, *pooled), library
        _call(library.forward, ctx.sizes, input, weight, None if bias is None else bias.contiguous(), output, places)
        ctx.save_for_backward(input, weight, places)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        input, weight, places = ctx.saved_tensors
        tasks = len(input), math.ceil(input.shape[1] / _CHUNK)
        for_input = input.new_empty(input.shape) if ctx.needs_input_grad[0] else None
        for_weight, for_bias = input.new_empty(*tasks, *weight.shape[1:]), input.new_empty(*tasks, weight.shape[1])
        _call(
            ctx.library.backward,
            ctx.sizes,
            input,
            weight,
            gradient.contiguous(),
            places,
            for_input,
            for_weight,
            for_bias,
        )
        return for_input, for_weight.sum(1), for_bias.sum(1) if ctx.needs_input_grad[2] else None, None, None


def _call(function: Any, sizes: tuple[int, ...], input: Tensor, *others: Tensor | None) -> None:
    call(function, (*sizes, *input.stride()), input, *others)
