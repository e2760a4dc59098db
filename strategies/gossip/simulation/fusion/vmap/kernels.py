"""C kernels for the layers of a small transformer, on stacks of nodes. Each gives None where torch's should run."""

import ctypes
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from litflock.strategies.gossip.execution.compiler import call, compiled, takes_kernels

_SOURCE = Path(__file__).with_suffix(".c")
# The kernel reads a node's matrix once for every 16 columns of the result, so it must stay in the cache.
_LARGEST_MATRIX = 2**17
# The kernel keeps one head's scores on the stack, and all heads' for the backward pass.
_LONGEST_TEXT = 128
# With fewer, the loss costs too little to matter.
_FEWEST_CLASSES = 64


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """For [nodes, rows, in], [nodes, out, in] and [nodes, out]."""
    (_, count, width), height = rows.shape, weight.shape[1]
    fits = width == weight.shape[2] and max(count * width, count * height, width * height) <= _LARGEST_MATRIX
    # With AVX-512, torch's own product may be twice as wide as this one.
    fits = fits and torch.backends.cpu.get_cpu_capability() == "AVX2"
    library = _library(rows, weight, *([] if bias is None else [bias])) if fits else None
    return _Linear.apply(rows, weight, bias, library) if library else None


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor | None:
    """For [batch, heads, length, width], with no dropout."""
    fits = key.shape == value.shape and (*query.shape[:2], query.shape[3]) == (*key.shape[:2], key.shape[3])
    fits = fits and max(query.shape[2], key.shape[2]) <= _LONGEST_TEXT
    # The output takes the query's memory order, and the kernel writes it row by row.
    fits = fits and query.stride(3) == key.stride(3) == value.stride(3) == 1 and 1 not in query.stride()[:3]
    if not (fits and (library := _library(query, key, value))):
        return None
    if mask is not None:
        shape = (*query.shape[:3], key.shape[2])
        broadcasts = 2 <= mask.dim() <= 4
        broadcasts = broadcasts and all(a in (1, b) for a, b in zip(mask.shape[::-1], shape[::-1], strict=False))
        if is_causal or mask.requires_grad or mask.dtype not in (torch.bool, query.dtype) or not broadcasts:
            return None
        mask = torch.where(mask, query.new_zeros(()), -torch.inf) if mask.dtype == torch.bool else mask
        mask = mask.expand(*mask.shape[:-2], *shape[2:]).mT.contiguous().expand(*shape[:2], -1, -1)
    factor = query.new_tensor(query.shape[3] ** -0.5 if scale is None else scale)
    return _Attention.apply(query, key, value, mask, factor, is_causal, library)


def gelu(values: Tensor) -> Tensor | None:
    library = _library(values) if values.is_contiguous() else None
    return _Gelu.apply(values, library) if library else None


def layer_norm(values: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor | None:
    """Over the last dimension of [nodes, ..., width], with a weight and a bias of [nodes, width]."""
    fits = values.dim() > 1 and weight.shape == bias.shape == (len(values), values.shape[-1])
    library = _library(values, weight, bias) if fits else None
    return (
        _LayerNorm.apply(values.contiguous(), weight.contiguous(), bias.contiguous(), eps, library) if library else None
    )


def cross_entropy(scores: Tensor, targets: Tensor, ignored: int) -> Tensor | None:
    """Each row's loss, for [rows, classes] and [rows]."""
    fits = scores.is_contiguous() and targets.is_cpu and targets.dtype == torch.int64
    library = _library(scores) if fits and scores.shape[1] >= _FEWEST_CLASSES else None
    # A target that is out of range is left to torch, which has the error for it.
    if not library or ((targets != ignored) & ((targets < 0) | (targets >= scores.shape[1]))).any():
        return None
    return _CrossEntropy.apply(scores, targets.contiguous(), ignored, library)


def _library(*tensors: Tensor) -> ctypes.CDLL | None:
    # Only with AVX2 do the product's tiles fit the registers.
    has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    are_plain = all(type(each) in (Tensor, torch.nn.Parameter) and each.is_cpu and each.numel() for each in tensors)
    suits = has_avx and are_plain and tensors[0].dtype == torch.float32 and takes_kernels(*tensors)
    return compiled(_SOURCE) if suits else None


def _products(library: ctypes.CDLL, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    (count, height, depth), width = left.shape, right.shape[2]
    output, bias = left.new_empty(count, height, width), None if bias is None else bias.contiguous()
    sizes = count, height, width, depth, *left.stride(), *right.stride(), width
    call(library.products, sizes, left, right, bias, output)
    return output


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, library: ctypes.CDLL) -> Tensor:
        ctx.library = library
        ctx.save_for_backward(rows, weight)
        return _products(library, rows, weight.mT, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (rows, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _products(ctx.library, gradient, weight) if needs[0] else None,
            _products(ctx.library, gradient.mT, rows) if needs[1] else None,
            gradient.sum(1) if needs[2] else None,
            None,
        )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: Tensor, *others: Any) -> Tensor:
        is_causal, ctx.library = others
        batch, heads, queries, width = query.shape
        # In torch's memory order, by which a later dropout draws its mask.
        weights, output = query.new_empty(batch, heads, queries, key.shape[2]), torch.empty_like(query)
        strides = (stride for each in (query, key, value, output) for stride in each.stride())
        ctx.sizes = *weights.shape, width, is_causal, *strides
        sizes = *ctx.sizes, *((0,) * 4 if mask is None else mask.stride())
        call(ctx.library.attend, sizes, query, key, value, mask, scale, weights, output)
        ctx.save_for_backward(query, key, value, scale, weights)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        *inputs, scale, weights = ctx.saved_tensors
        found = [each.new_empty(each.transpose(1, 2).shape).transpose(1, 2) for each in inputs]
        call(ctx.library.attend_backward, (*ctx.sizes, *gradient.stride()), *inputs, gradient, scale, weights, *found)
        return *found, None, None, None, None


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, library: ctypes.CDLL) -> Tensor:
        ctx.library = library
        ctx.save_for_backward(values)
        call(library.gelu, (values.numel(),), values, output := torch.empty_like(values))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (values,) = ctx.saved_tensors
        output = torch.empty_like(values)
        call(ctx.library.gelu_backward, (values.numel(),), values, gradient.contiguous(), output)
        return output, None


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor, eps: float, library: ctypes.CDLL) -> Tensor:
        nodes, width = weight.shape
        ctx.sizes, ctx.library = (nodes, values.numel() // weight.numel(), width), library
        statistics, output = values.new_empty(values.numel() // width, 2), torch.empty_like(values)
        call(library.layer_norm, ctx.sizes, values, weight, bias, values.new_tensor(eps), statistics, output)
        ctx.save_for_backward(values, weight, statistics)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        values, weight, statistics = ctx.saved_tensors
        found = torch.empty_like(values), torch.zeros_like(weight), torch.zeros_like(weight)
        call(ctx.library.layer_norm_backward, ctx.sizes, values, weight, statistics, gradient.contiguous(), *found)
        return *found, None, None


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, targets: Tensor, ignored: int, library: ctypes.CDLL) -> Tensor:
        ctx.sizes, ctx.library = (*scores.shape, ignored), library
        statistics, losses = scores.new_empty(len(scores), 2), scores.new_empty(len(scores))
        call(library.cross_entropy, ctx.sizes, scores, targets, statistics, losses)
        ctx.save_for_backward(scores, targets, statistics)
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        saved = ctx.saved_tensors
        found = torch.empty_like(saved[0])
        call(ctx.library.cross_entropy_backward, ctx.sizes, *saved, gradient.contiguous(), found)
        return found, None, None, None
