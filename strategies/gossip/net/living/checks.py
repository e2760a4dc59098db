"""What a peer's bytes must be like, for each kind of call."""

from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from litflock.common.messages import MalformedMessageError, decode
from litflock.strategies.gossip.net.living.collectives import NOT_FINITE
from litflock.strategies.gossip.net.living.line import Check

_CONTAINERS = (dict, list, tuple, set, Tensor)


def is_finite(tensor: Tensor) -> bool:
    # A sum is the cheapest test. Finite numbers that overflow it get a second look.
    return not tensor.is_floating_point() or bool(tensor.sum().isfinite() or tensor.isfinite().all())


def anything(_: Tensor) -> None:
    pass


def any_value(message: Tensor) -> None:
    _read(message)


def tensor_like(own: Tensor, must_be_finite: bool = False) -> Check:
    def check(message: Tensor) -> None:
        if len(message) != own.nbytes:
            raise MalformedMessageError(f"it has {len(message):,} bytes where {own.nbytes:,} were due")
        if must_be_finite and len(message) and not is_finite(message.view(own.dtype)):
            raise MalformedMessageError(NOT_FINITE)

    return check


def value_like(own: Any, refuses_nan: bool) -> Check:
    def check(message: Tensor) -> None:
        value = _read(message)
        kinds = [[isinstance(each, kind) for kind in _CONTAINERS] for each in (own, value) if each is not None]
        if kinds[:1] != kinds[-1:]:
            raise MalformedMessageError(f"it is a {type(value).__name__} where a {type(own).__name__} was due")
        if refuses_nan and has_nan(value):
            raise MalformedMessageError(NOT_FINITE)

    return check


def is_part_of_a_sum(value: Any) -> bool:
    """Whether it is a topic and a part, as `Meetings` sends them."""
    match value:
        case (tuple(topic), Tensor() | None):
            return all(isinstance(each, int) for each in topic)
    return False


def part_like(topic: tuple[int, ...], own: Tensor | None, must_be_finite: bool) -> Check:
    def check(message: Tensor) -> None:
        if not is_part_of_a_sum(value := _read(message)):
            raise MalformedMessageError("it is not the small sum that was due")
        theirs, part = value
        if theirs == topic and part is not None and own is not None and part.shape != own.shape:
            raise MalformedMessageError(f"it has the shape {list(part.shape)} where {list(own.shape)} was due")
        if must_be_finite and part is not None and not is_finite(part):
            raise MalformedMessageError(NOT_FINITE)

    return check


def has_nan(value: Any) -> bool:
    """A buffer that a step writes may well hold infinity, as a running minimum does at first."""
    found: list[bool] = []
    apply_to_collection(value, Tensor, lambda each: found.append(bool(torch.isnan(each).any())))
    return any(found)


def _read(message: Tensor) -> Any:
    try:
        return decode(message, as_views=True)
    except MalformedMessageError:
        raise MalformedMessageError("it is not made of tensors and plain values") from None
