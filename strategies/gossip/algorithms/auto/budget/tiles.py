"""The bytes of a tile, which is 32 values on an even grid with one scale. They decode alike on every machine."""

import math
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

TILE = 32
#: With fewer bits, the noise of two roundings costs more than sending a tile less often does.
FEWEST_BITS, MOST_BITS = 3, 8

_ROOTS_OF_TWO = (1.0, 1.1875, 1.40625, 1.6875)
#: The grid's spacing for each value of a tile's first byte. The products with a level are exact in float32.
_SPACINGS = [0.0, *(math.ldexp(_ROOTS_OF_TWO[code % 4], code // 4 - 44) for code in range(1, 256))]
_LOW_BITS = 0x0101010101010101
#: A product with this gathers the low bits of eight bytes in the highest byte.
_GATHER = 0x0102040810204080


def bytes_of(bits: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each tile. One with no bits is left out."""
    return np.where(bits > 0, 1 + bits * (TILE // 8), 0)


class Format:
    """For a list of tiles with these bits, which must not rise. The scales come first, and then each plane of bits."""

    def __init__(self, bits: NDArray[np.int64], device: torch.device) -> None:
        self._tiles = len(bits)
        self._in_plane = [count for plane in range(MOST_BITS) if (count := int((bits > plane).sum()))]
        self._top = torch.from_numpy((2**bits - 1).astype(np.float32)).to(device).unsqueeze(1)
        self._spacings, self._spread = _tables(device)

    def encode(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """From finite [..., tiles, TILE] to the bytes [..., B], and the values that those stand for."""
        wanted = values.abs().amax(-1, keepdim=True).float() * (1.8 / self._top)
        scales = torch.bucketize(wanted, self._spacings).clamp_(max=len(_SPACINGS) - 1)
        spacing = self._spacings[scales]
        levels = (values / spacing.clamp(min=_SPACINGS[1])).add_((self._top + 1) / 2).floor_()
        levels = levels.clamp_(min=0).clamp_(max=self._top)
        words = levels.to(torch.uint8).view(torch.int64)
        planes = [
            ((words[..., :count, :] >> plane) & _LOW_BITS).mul_(_GATHER).bitwise_right_shift_(56).to(torch.uint8)
            for plane, count in enumerate(self._in_plane)
        ]
        message = torch.cat([each.flatten(-2) for each in (scales.to(torch.uint8), *planes)], -1)
        return message, levels.sub_(self._top / 2).mul_(spacing)

    def decode(self, message: Tensor, dtype: torch.dtype) -> Tensor:
        scales, *planes = message.split([self._tiles, *(count * TILE // 8 for count in self._in_plane)], -1)
        words = message.new_zeros(*scales.shape, TILE // 8, dtype=torch.int64)
        for plane, (packed, count) in enumerate(zip(planes, self._in_plane, strict=True)):
            bits = self._spread.index_select(0, packed.int().flatten()).view(*scales.shape[:-1], count, TILE // 8)
            words[..., :count, :].add_(bits, alpha=1 << plane)
        return words.view(torch.uint8).to(dtype).sub_(self._top / 2).mul_(self._spacings[scales.long()].unsqueeze(-1))


@cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """The spacings, and each byte with its bits spread over eight bytes."""
    spread = [sum((byte >> bit & 1) << 8 * bit for bit in range(8)) for byte in range(256)]
    return torch.tensor(_SPACINGS, dtype=torch.float32, device=device), torch.tensor(spread, device=device)
