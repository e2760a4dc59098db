"""Tensors and NumPy arrays alike: their size, their equality, and copies that stay views of one another."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from litflock.strategies.gossip.site.copy_on_write import lazy_copy, place_of
from litflock.strategies.gossip.site.entries import ALIGNMENT, same_bits
from litflock.strategies.gossip.site.torch_internals import address_of

#: Smaller tensors on a CPU are copied at once, since torch cannot `resize_` one that has had a lazy copy.
_LAZY_BYTES = 2**20


def size_in_bytes(array: Any) -> int:
    return array.numel() * array.element_size() if isinstance(array, Tensor) else array.nbytes


def are_same_arrays(first: Any, second: Any) -> bool:
    """Bit for bit. A tensor and a lazy copy of it are not read while neither has been written to."""
    if isinstance(first, Tensor) != isinstance(second, Tensor):
        return False
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if not isinstance(first, Tensor):
        return np.array_equal(_bits_of_array(first), _bits_of_array(second))
    if first.device != second.device:
        return False
    return first.is_meta or place_of(first) == place_of(second) or bool(same_bits(_dense(first), _dense(second)))


def copies_of(arrays: Sequence[Any], lazily: bool = False) -> list[Any]:
    """Where arrays share memory, so do their copies. With `lazily`, small tensors get lazy copies too."""
    views: dict[int, Any] = {}
    # A copy made during validation must stay fit for training.
    with torch.inference_mode(False):
        for group in overlapping(arrays):
            views.update(zip(map(id, group), _views_of_one_copy(group), strict=True))
        return [_like(each, views[id(each)] if id(each) in views else _copy(each, lazily)) for each in arrays]


def record_of(array: Any) -> Any:
    """A copy that is never written to, so a lazy one may be cut from a larger tensor."""
    if not isinstance(array, Tensor):
        return array.copy()
    return lazy_copy(array) if _is_slow_to_compare(array) else array.detach().clone()


def overlapping(arrays: Sequence[Any]) -> list[list[Any]]:
    """The groups of two or more that reach into each other's memory."""
    spans = [(_span_of(each), each) for each in arrays if _can_be_a_view(each)] if len(arrays) > 1 else []
    groups: list[list[Any]] = []
    end = (-1, 0)
    for span, array in sorted(spans, key=lambda pair: pair[0]):
        if (span.storage, span.start) >= end:
            groups.append([])
        groups[-1].append(array)
        end = max(end, (span.storage, span.stop))
    return [group for group in groups if len(group) > 1]


class _Span(NamedTuple):
    #: Tells lazy copies apart, which have one address. 0 for all memory that NumPy may reach.
    storage: int
    start: int
    stop: int
    first_element: int


def _span_of(array: Any) -> _Span:
    if isinstance(array, Tensor):
        width, storage = array.element_size(), array.untyped_storage()
        key = id(storage) if storage.resizable() else 0
        first = address_of(array) + int(array.storage_offset()) * width
        strides = [stride * width for stride in array.stride()]
    else:
        key, width, strides = 0, array.itemsize, array.strides
        first = array.__array_interface__["data"][0]
    ends = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
    below, above = sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)
    return _Span(key, first + below, first + above + width, first)


def _can_be_a_view(array: Any) -> bool:
    if type(array) is np.ndarray:
        return array.size > 0
    is_dense = type(array) in (Tensor, nn.Parameter) and array.layout is torch.strided
    return is_dense and not (array.is_nested or array.is_quantized) and array.numel() > 0 and all(array.stride())


def _views_of_one_copy(group: Sequence[Any]) -> list[Any]:
    spans = list(map(_span_of, group))
    start = min(span.start for span in spans) // ALIGNMENT * ALIGNMENT
    size = max(span.stop for span in spans) - start
    device = group[0].device if isinstance(group[0], Tensor) else "cpu"
    memory = torch.zeros(size + -size % ALIGNMENT, dtype=torch.uint8, device=device)
    views = []
    for array, span in zip(group, spans, strict=True):
        offset = span.first_element - start
        view: Any
        if isinstance(array, Tensor):
            view = memory.view(array.dtype).as_strided(array.shape, array.stride(), offset // array.element_size())
            view = view.copy_(array.detach()).detach()
        else:
            view = np.ndarray(array.shape, array.dtype, memory.numpy(), offset, array.strides)
            view[...] = array
        views.append(view)
    return views


def _copy(array: Any, lazily: bool) -> Any:
    if not isinstance(array, Tensor):
        return array.copy()
    if not (lazily or _is_slow_to_compare(array)) or array.is_inference():
        return array.detach().clone()
    # A write to a lazy copy of a slice would copy all that it is cut from. On a GPU, comparing costs more than that.
    is_slice = array.is_cpu and _can_be_a_view(array) and array.untyped_storage().nbytes() > 2 * size_in_bytes(array)
    return array.detach().clone() if is_slice else lazy_copy(array)


def _is_slow_to_compare(tensor: Tensor) -> bool:
    return size_in_bytes(tensor) >= (_LAZY_BYTES if tensor.is_cpu else 1)


def _like(array: Any, copy: Any) -> Any:
    if isinstance(array, nn.Parameter):
        return nn.Parameter(copy, array.requires_grad)
    return copy.requires_grad_(array.requires_grad and array.is_leaf) if isinstance(array, Tensor) else copy


def _bits_of_array(array: np.ndarray) -> np.ndarray:
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return flat if len(flat) % 8 else flat.view(np.uint64)


def _dense(tensor: Tensor) -> Tensor:
    dense = tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()
    return (dense.dequantize() if dense.is_quantized else dense).resolve_conj().resolve_neg()
