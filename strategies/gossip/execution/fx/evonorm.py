"""The nodes' EvoNorm, in the fastest form that the device and the layer allow."""

import ctypes
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from litflock.common.evonorm import evonorm as plain_evonorm
from litflock.strategies.gossip.execution.compiler import C_REALS, call, compiled, takes_kernels
from litflock.strategies.gossip.execution.fx import group_statistics
from litflock.strategies.gossip.execution.fx.layouts import images_of, pixels_of

_SOURCE = Path(__file__).with_suffix(".c")
# The kernel keeps four values a channel on the stack.
_MOST_CHANNELS = 2**14


def evonorm(images: Tensor, weight: Tensor, bias: Tensor, slope: Tensor | None, groups: int, eps: float) -> Tensor:
    """`common.evonorm.evonorm` for folded images."""
    if not group_statistics.suits(images):
        return plain_evonorm(images, weight, bias, slope, groups, eps)
    fits = slope is None and images.shape[1] == len(weight) == len(bias) <= _MOST_CHANNELS and not len(weight) % groups
    if fits and takes_kernels(images, weight, bias) and (library := compiled(_SOURCE, REAL=C_REALS[images.dtype])):
        return _CompiledEvoNorm.apply(images, weight, bias, groups, eps, library)
    return group_statistics.EvoNorm.apply(images, weight, bias, slope, groups, eps)


class _CompiledEvoNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, images: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, library: ctypes.CDLL
    ) -> Tensor:
        pixels, weight = pixels_of(images), weight.contiguous()
        batch, height, width, channels = pixels.shape
        ctx.sizes, ctx.library = (batch, height * width, channels, groups), library
        output, statistics = torch.empty_like(pixels), pixels.new_empty(2, batch, channels)
        call(library.forward, ctx.sizes, pixels, weight, bias.contiguous(), pixels.new_tensor(eps), output, *statistics)
        ctx.save_for_backward(pixels, weight, statistics)
        return images_of(output)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        pixels, weight, statistics = ctx.saved_tensors
        for_input, per_image = torch.empty_like(pixels), torch.empty_like(statistics)
        call(ctx.library.backward, ctx.sizes, pixels, weight, *statistics, pixels_of(gradient), for_input, *per_image)
        return images_of(for_input), *per_image.sum(1), None, None, None
