"""The nodes' batches, or what their steps have returned, as if one model had read them all at once."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


class NotJoinable(Exception):
    """The parts have no common form, as with sequences that are padded to other lengths."""


def join(parts: Sequence[Any], sizes: Sequence[int | None], are_results: bool = False) -> Any:
    """`sizes` has each part's number of samples. Of results, a single real number is taken for a mean over those."""
    first = parts[0]
    if None in sizes or any(type(each) is not type(first) for each in parts):
        raise NotJoinable

    def inside(items: Sequence[Any]) -> Any:
        return join(items, sizes, are_results)

    if isinstance(first, Tensor | np.ndarray) and first.ndim:
        if [each.shape for each in parts] != [(size, *first.shape[1:]) for size in sizes] or _is_sparse(first):
            raise NotJoinable
        return torch.cat(list(parts)) if isinstance(first, Tensor) else np.concatenate(parts)
    if isinstance(first, MutableMapping) and all(each.keys() == first.keys() for each in parts):
        joined: Any = copy.copy(first)
        joined.update({key: inside([each[key] for each in parts]) for key in first})
        return joined
    if dataclasses.is_dataclass(first) and hasattr(first, "__dict__"):
        joined = copy.copy(first)
        vars(joined).update(inside([vars(each) for each in parts]))
        return joined
    if isinstance(first, list | tuple):
        if list(map(len, parts)) == list(sizes) and not _are_fields(first):
            return type(first)(item for each in parts for item in each)
        if len(set(map(len, parts))) == 1:
            return getattr(first, "_make", type(first))(map(inside, zip(*parts, strict=True)))
    if are_results and (isinstance(first, float) or (isinstance(first, Tensor) and first.is_floating_point())):
        return sum(each * size for each, size in zip(parts, sizes, strict=True)) / sum(sizes)  # type: ignore[arg-type]
    # A whole number among results may be a count or an index.
    if first is None or (isinstance(first, str if are_results else str | int | float) and len(set(parts)) == 1):
        return first
    raise NotJoinable


def _is_sparse(array: Any) -> bool:
    return isinstance(array, Tensor) and (array.is_nested or array.layout != torch.strided)


def _are_fields(items: Any) -> bool:
    """For as many items as there are samples: whether they are like (inputs, targets) all the same."""

    def has_all_samples(item: Any) -> bool:
        if isinstance(item, Mapping):
            return all(map(has_all_samples, item.values()))
        has_rows = isinstance(item, list | tuple) or (isinstance(item, Tensor | np.ndarray) and item.ndim > 0)
        return has_rows and len(item) == len(items)

    return hasattr(items, "_make") or all(map(has_all_samples, items))
