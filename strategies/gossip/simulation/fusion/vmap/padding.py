"""Batches of text whose length differs between nodes, padded on the right to one length.

Nothing here knows whether a network bears that. `VmapMethod` tries it on one batch first.
"""

import inspect
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from litflock.strategies.gossip.execution.group import Call

Dims = tuple[int, ...]
#: A shape, with None where it has the length.
_Pattern = tuple[int | None, ...]
#: Lengths to try padding at. They are primes, so that no other dimension of the network is likely to have that size.
_TRIAL_LENGTHS = (61, 31, 23, 17, 13, 11, 7)


class NotPaddable(BaseException):
    """Which dimensions of a tensor are the length cannot be told. The network's own handlers must let this pass."""


@dataclass
class Padding:
    """How to pad one kind of call, and where the length then turns up."""

    #: The value to pad with, by the place of the tensor in the call.
    fills: dict[int, int]
    #: The shapes that random operations got in the trial, by operation and argument.
    patterns: dict[Hashable, set[_Pattern]] = field(default_factory=dict)
    #: The dimensions of each output that are the length.
    output_dims: list[Dims] = field(default_factory=list)

    def lengths_of(self, calls: Sequence[Call]) -> list[int]:
        return [call.tensors[next(iter(self.fills))].shape[1] for call in calls]

    def stack(self, place: int, tensors: Sequence[Tensor], length: int) -> Tensor:
        if place not in self.fills:
            return torch.stack(list(tensors))
        batch, _, *rest = tensors[0].shape
        stacked = tensors[0].new_full((len(tensors), batch, length, *rest), self.fills[place])
        torch._foreach_copy_([row[:, : each.shape[1]] for row, each in zip(stacked, tensors, strict=True)], tensors)  # type: ignore[arg-type]
        return stacked


@dataclass
class Lengths:
    """The lengths in one pass."""

    padding: Padding
    own: Sequence[int]
    padded: int
    is_trial: bool = False

    def dims_of(self, use: Hashable, shape: torch.Size) -> Dims:
        known = self.padding.patterns.setdefault(use, set())
        if self.is_trial:
            known.add(tuple(None if size == self.padded else size for size in shape))
        fitting = [each for each in known if shape == tuple(self.padded if size is None else size for size in each)]
        if len(fitting) != 1:
            raise NotPaddable
        return tuple(dim for dim, size in enumerate(fitting[0]) if size is None)

    def unpad(self, row: int, tensor: Tensor, dims: Dims) -> Tensor:
        for dim in dims:
            tensor = tensor.narrow(dim, 0, self.own[row])
        return tensor

    def pad(self, tensor: Tensor, dims: Dims) -> Tensor:
        """With zeros, and in the same memory order."""
        if all(tensor.shape[dim] == self.padded for dim in dims):
            return tensor
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        amounts = [(0, self.padded - tensor.shape[dim] if dim in dims else 0) for dim in reversed(order)]
        padded = nn.functional.pad(tensor.permute(order), list(itertools.chain(*amounts)))
        return padded.permute([order.index(dim) for dim in range(len(order))])


def signature_without_length(call: Call) -> Hashable:
    return call.structure, *((each.shape[:1], each.shape[2:], each.dim(), each.dtype) for each in call.tensors)


def places_to_pad(calls: Sequence[Call]) -> tuple[int, ...]:
    """The tensors whose second dimension differs between nodes, provided that it is one length within each node."""
    columns = zip(*(call.tensors for call in calls), strict=True)
    places = tuple(place for place, column in enumerate(columns) if len({each.shape for each in column}) > 1)
    return places if all(len({call.tensors[place].shape[1] for place in places}) == 1 for call in calls) else ()


def fills_for(network: nn.Module, call: Call, places: Sequence[int]) -> dict[int, int]:
    """By the arguments' names, as transformers and torch.nn use them."""
    args, kwargs = call.structure.build(call.tensors)
    named: dict[str, Any] = dict(zip(inspect.signature(network.forward).parameters, args, strict=False)) | kwargs
    for value in list(named.values()):
        named.update(value if hasattr(value, "keys") else {})
    names = {id(value): str(name) for name, value in named.items()}

    def fill(tensor: Tensor) -> int:
        name = names.get(id(tensor), "")
        if tensor.dtype == torch.bool:
            return "pad" in name
        if name == "input_ids":
            return getattr(getattr(network, "config", None), "pad_token_id", None) or 0
        return -100 if name == "labels" and tensor.dtype == torch.int64 else 0

    return {place: fill(call.tensors[place]) for place in places}


def trial_length(call: Call, places: Sequence[int]) -> int | None:
    """No longer than the call, since the network may take no more."""
    batch, length, *_ = call.tensors[places[0]].shape
    return next((each for each in _TRIAL_LENGTHS if each <= length and each != batch), None)
