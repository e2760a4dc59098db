"""3x3 convolutions on a CPU with a quarter of the multiplications. They are most of ResNet's and VGG's time."""

import ctypes
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from litflock.strategies.gossip.execution.compiler import C_REALS, call, compiled, takes_kernels
from litflock.strategies.gossip.execution.fx.layouts import images_of, pair, pixels_of

_SOURCE = Path(__file__).with_suffix(".c")
# Beyond this, the transformed filters no longer fit in the cache.
_MOST_CHANNELS = 128
# Emptier 4x4 tiles waste what is saved, and fewer do not repay transforming the filters.
_LEAST_FILLED, _FEWEST_TILES = 0.6, 32
_TILES_PER_TASK = 256


def suits(input: Any, weight: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> bool:
    """Whether the kernel takes a convolution on a CPU. Of `input` and `weight` it reads the shape and dtype."""
    filters, channels, *kernel = weight.shape[-4:]
    batch, given, height, width = input.shape[-4:]
    tiles = _tiles(height, width)
    return (
        kernel == [3, 3]
        and (padding == "same" if isinstance(padding, str) else pair(padding) == (1, 1))
        and pair(stride) == pair(dilation) == (1, 1)
        and groups == 1
        and given == channels
        and all(0 < count <= _MOST_CHANNELS and count % 16 == 0 for count in (channels, filters))
        and height * width >= _LEAST_FILLED * 16 * tiles
        and batch * tiles >= _FEWEST_TILES
        and takes_kernels(input, weight)
    )


def convolve(images: Tensor, weight: Tensor) -> Tensor | None:
    """Folded images by `[nodes, filters, channels, 3, 3]`, or None if the kernel cannot be built."""
    library = compiled(_SOURCE, REAL=C_REALS[images.dtype], FILTERS=weight.shape[1], CHANNELS=weight.shape[2])
    return None if library is None else _Winograd.apply(images, weight, library)


def _tiles(height: int, width: int) -> int:
    return math.ceil(height / 4) * math.ceil(width / 4)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, library: ctypes.CDLL) -> Tensor:
        pixels = pixels_of(images)
        (batch, height, width, _), (nodes, filters) = pixels.shape, weight.shape[:2]
        chunk = math.ceil(_TILES_PER_TASK / _tiles(height, width))
        ctx.sizes, ctx.chunks, ctx.library = (nodes, batch, height, width, chunk), math.ceil(batch / chunk), library
        output = pixels.new_empty(batch, height, width, nodes * filters)
        if call(library.forward, ctx.sizes, pixels, weight.permute(0, 3, 4, 2, 1).contiguous(), output):
            raise MemoryError("No memory is left for a convolution's tiles.")
        ctx.save_for_backward(pixels, weight)
        return images_of(output)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        pixels, weight = ctx.saved_tensors
        taps = weight.permute(0, 3, 4, 1, 2).contiguous()
        for_input = torch.empty_like(pixels) if ctx.needs_input_grad[0] else None
        for_taps = taps.new_empty(len(taps), ctx.chunks, *taps.shape[1:])
        if call(ctx.library.backward, ctx.sizes, pixels, taps, pixels_of(gradient), for_input, for_taps):
            raise MemoryError("No memory is left for a convolution's tiles.")
        for_weight = for_taps.sum(1).permute(0, 3, 4, 1, 2).contiguous()
        return None if for_input is None else images_of(for_input), for_weight, None
