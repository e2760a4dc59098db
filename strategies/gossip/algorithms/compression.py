"""Lossy codes for messages. Each turns a row of D values into a row of bytes, whose length depends on D alone.

In every code, a row of zero bytes stands for zeros.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from litflock.common.errors import UsageError
from litflock.common.options import checked_integer, checked_number, option_names, refuse_unknown_options
from litflock.common.registry import Registry

#: How many codes share a scale.
BLOCK = 128
_MANTISSA_BITS = 23


@dataclass(frozen=True)
class Codec(ABC):
    name: ClassVar[str]

    @abstractmethod
    def encode(self, values: Tensor) -> Tensor:
        """[R, D] floats as [R, B] bytes."""

    @abstractmethod
    def add_decoded(self, target: Tensor, payload: Tensor) -> None:
        """Add the values in [R, B] bytes to target [R, D]."""

    @property
    def safe_rate(self) -> float:
        """A γ at which CHOCO is stable with this code."""
        return 1.0

    def decode(self, payload: Tensor, like: Tensor) -> Tensor:
        """The values in `payload`, with the row length and dtype of `like`."""
        values = like.new_zeros(len(payload), like.shape[1])
        self.add_decoded(values, payload)
        return values

    def settings(self) -> dict[str, Any]:
        return {"compression": self.name, **asdict(self)}


@dataclass(frozen=True)
class Quantized(Codec):
    """`bits` bits a value, evenly spaced about 0, and a float32 scale for each block."""

    name = "quantized"
    bits: int = 8

    def __post_init__(self) -> None:
        checked_integer("bits", self.bits, 2, 8)

    def encode(self, values: Tensor) -> Tensor:
        blocks = _in_blocks(values.float())
        top = 2 ** (self.bits - 1) - 1
        scale = blocks.abs().amax(-1, keepdim=True).div_(top).clamp_(min=torch.finfo(torch.float32).tiny)
        codes = blocks.div(scale).add_(top + 0.5).to(torch.uint8)
        return torch.cat([as_bytes(scale), pack_bits(codes, self.bits)], -1).flatten(1)

    def add_decoded(self, target: Tensor, payload: Tensor) -> None:
        scale, codes = _split_blocks(payload, self.bits)
        target.add_(codes.float().sub_(2 ** (self.bits - 1) - 1).mul_(scale).flatten(1)[:, : target.shape[1]])

    @property
    def safe_rate(self) -> float:
        return min(1.0, self.bits / 4)


@dataclass(frozen=True)
class Sign(Codec):
    """One bit a value, and each block's mean magnitude as a float32."""

    name = "sign"

    def encode(self, values: Tensor) -> Tensor:
        blocks = _in_blocks(values.float())
        scale = blocks.abs().mean(-1, keepdim=True)
        scale[:, -1] *= BLOCK / (values.shape[1] % BLOCK or BLOCK)
        return torch.cat([as_bytes(scale), pack_bits((blocks >= 0).view(torch.uint8), 1)], -1).flatten(1)

    def add_decoded(self, target: Tensor, payload: Tensor) -> None:
        scale, codes = _split_blocks(payload, 1)
        target.add_(codes.float().sub_(0.5).mul_(2 * scale).flatten(1)[:, : target.shape[1]])

    @property
    def safe_rate(self) -> float:
        return 0.45


@dataclass(frozen=True)
class TopK(Codec):
    """The largest `fraction` of the values, each as a float32 and an int32 position."""

    name = "top-k"
    fraction: float = 0.05

    def __post_init__(self) -> None:
        checked_number("fraction", self.fraction, 0, 1, ends="(]")

    def encode(self, values: Tensor) -> Tensor:
        where = values.abs().topk(math.ceil(self.fraction * values.shape[1]), sorted=False).indices
        return torch.cat([as_bytes(values.gather(1, where).float()), as_bytes(where.int())], 1)

    def add_decoded(self, target: Tensor, payload: Tensor) -> None:
        kept, where = payload.chunk(2, 1)
        target.scatter_add_(1, from_bytes(where, torch.int32).long(), from_bytes(kept, torch.float32).to(target))

    @property
    def safe_rate(self) -> float:
        return min(1.0, 3 * self.fraction)


@dataclass(frozen=True)
class Sparse(Codec):
    """One byte for each `group` values: which of them is the largest, its sign, and the nearest power of two.

    A group's members lie far apart in the row, so a small layer with large changes gets a byte for each value.
    A power of two is coded exactly, so a change that is relayed gains no error on its way.
    Exponents count down from the largest in their block, which takes one more byte.
    """

    name = "sparse"
    group: int = 8

    def __post_init__(self) -> None:
        if checked_integer("group", self.group, 1) not in (4, 8, 16, 32):
            raise UsageError(f"group must be 4, 8, 16 or 32, not {self.group}.")

    @property
    def _levels(self) -> int:
        """The magnitudes that a byte has room for, of which the first is 0."""
        return 128 // self.group

    def encode(self, values: Tensor) -> Tensor:
        rows, size = values.shape
        groups = math.ceil(size / self.group)
        raw = values.float().view(torch.int32)
        members = torch.arange(self.group, device=values.device)
        # Magnitudes compare as integers. With each member's number in the lowest bits, one quick `amax` finds both.
        keys = raw.new_empty(rows, self.group * groups)
        torch.bitwise_and(raw, 2**31 - self.group, out=keys[:, :size])
        keys[:, size:] = -1
        best = keys.view(rows, self.group, groups).bitwise_or_(members.int().unsqueeze(1)).amax(1)
        member = best & (self.group - 1)
        negative = raw.gather(1, _positions(member, size)) < 0
        exponent = ((best >> (_MANTISSA_BITS - 1)).add_(1) >> 1).clamp_(max=255)
        top = _in_blocks(exponent).amax(-1)
        level = exponent.sub_(self._floor(top, groups)).clamp_(min=0)
        codes = level.mul_(2).add_(negative).mul_(self.group).add_(member)
        return torch.cat([codes, top], 1).to(torch.uint8)

    def add_decoded(self, target: Tensor, payload: Tensor) -> None:
        groups = math.ceil(target.shape[1] / self.group)
        codes, top = payload[:, :groups].int(), payload[:, groups:].int()
        level = codes >> self.group.bit_length()
        exponent = (level + self._floor(top, groups)).mul_(level.clamp_(max=1))
        sign = (codes >> (self.group.bit_length() - 1)) << 31
        values = (exponent << _MANTISSA_BITS).bitwise_or_(sign).view(torch.float32)
        target.scatter_add_(1, _positions(codes & (self.group - 1), target.shape[1]), values.to(target))

    def _floor(self, top: Tensor, groups: int) -> Tensor:
        """For each group, the exponent of level 0."""
        return (top - (self._levels - 1)).clamp_(min=0).unsqueeze(-1).expand(-1, -1, BLOCK).flatten(1)[:, :groups]

    @property
    def safe_rate(self) -> float:
        return 2 / self.group


@dataclass(frozen=True)
class Rounded(Codec):
    """Each value in a 16-bit float type."""

    name = "rounded"
    dtype: torch.dtype = torch.bfloat16

    def encode(self, values: Tensor) -> Tensor:
        return as_bytes(values.to(self.dtype))

    def add_decoded(self, target: Tensor, payload: Tensor) -> None:
        target.add_(from_bytes(payload, self.dtype))


@dataclass(frozen=True)
class WithExactTail(Codec):
    """Another code, but for the last `tail` values of a row, which are sent as they are."""

    code: Codec
    tail: int

    def encode(self, values: Tensor) -> Tensor:
        return torch.cat([self.code.encode(values[:, : -self.tail]), as_bytes(values[:, -self.tail :])], 1)

    def add_decoded(self, target: Tensor, payload: Tensor) -> None:
        size = self.tail * target.element_size()
        self.code.add_decoded(target[:, : -self.tail], payload[:, :-size])
        target[:, -self.tail :].add_(from_bytes(payload[:, -size:], target.dtype))


CODECS: Registry[type[Codec]] = Registry(
    "compression",
    {codec.name: codec for codec in (Quantized, Sign, TopK, Sparse)},
    aliases={"8-bit": "quantized", "topk": "top-k"},
)


def build_codec(name: str | None, *, among: Sequence[str], **options: Any) -> Codec | None:
    """The code of this name, or else the one that takes the options given. Options that are None are skipped."""
    options = {key: value for key, value in options.items() if value is not None}
    if name is None and not options:
        return None
    if name is None:
        name = next(each for each in among if set(options) & set(option_names(CODECS[each]) or []))
    if (name := CODECS.canonical(name)) not in among:
        raise UsageError(f"The compression {name!r} does not suit this rule. Choose from: {', '.join(among)}.")
    refuse_unknown_options(options, option_names(CODECS[name]), f"The compression {name!r}")
    return CODECS[name](**options)


def _positions(member: Tensor, size: int) -> Tensor:
    groups = member.shape[1]
    return torch.arange(groups, device=member.device).add(member, alpha=groups).clamp_(max=size - 1)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Codes [..., 8n] below `2**bits` as bytes [..., bits·n]: a plane of 4, of 2 and of 1 bits, as `bits` needs."""
    planes = []
    done = 0
    for width in _plane_widths(bits):
        first, *rest = (codes >> done).bitwise_and_(2**width - 1).chunk(8 // width, -1)
        for place, part in enumerate(rest, 1):
            first.add_(part, alpha=2 ** (place * width))
        planes.append(first)
        done += width
    return torch.cat(planes, -1)


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    widths = _plane_widths(bits)
    count = packed.shape[-1] // bits
    codes = packed.new_zeros(*packed.shape[:-1], 8 * count)
    done = 0
    for width, plane in zip(widths, packed.split([width * count for width in widths], -1), strict=True):
        parts = torch.cat([plane >> shift for shift in range(0, 8, width)], -1)
        codes.add_(parts.bitwise_and_(2**width - 1), alpha=2**done)
        done += width
    return codes


def _plane_widths(bits: int) -> list[int]:
    return [width for width in (8, 4, 2, 1) if bits & width]


def _in_blocks(values: Tensor) -> Tensor:
    return pad(values, (0, -values.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))


def _split_blocks(payload: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    blocks = payload.unflatten(1, (-1, 4 + BLOCK * bits // 8))
    return from_bytes(blocks[..., :4], torch.float32), unpack_bits(blocks[..., 4:], bits)


def as_bytes(values: Tensor) -> Tensor:
    return (
        values.contiguous()
        .view(-1)
        .view(torch.uint8)
        .view(*values.shape[:-1], values.shape[-1] * values.element_size())
    )


def from_bytes(payload: Tensor, dtype: torch.dtype) -> Tensor:
    # The copy starts at an aligned address, which a slice of a message need not.
    flat = payload.clone(memory_format=torch.contiguous_format).view(-1).view(dtype)
    return flat.view(*payload.shape[:-1], payload.shape[-1] // dtype.itemsize)
