"""One parameter's axes, turned so that its gradient gathers in few coefficients.

Each axis (outputs, inputs, and the kernel's places) has an orthonormal basis of its own, as in Shampoo (Gupta et al.,
2018). The coefficients of the leading directions are the gradient's part of low rank.

The bases cost no bytes, because every node learns them from the sums that all have decoded. Unlike machines must still
agree on them. So the learning is in float64, starts from coefficients that are exact, and keeps eigenvalues apart.
"""

import math
from collections.abc import MutableMapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from litflock.strategies.gossip.algorithms.auto.budget.schedule import OCTAVE
from litflock.strategies.gossip.algorithms.auto.budget.tiles import TILE

State = MutableMapping[str, Tensor]

#: What is left of the earlier variances after each turn.
MEMORY = 0.7
#: A long axis is turned in blocks, which bounds the arithmetic for each value. Large parameters take smaller ones.
_BLOCK, _BLOCK_OF_LARGE, _LARGE = 128, 64, 2**18
#: No direction counts as less than this share of the mean, or it would never be sent and so never be seen to grow.
_FLOOR = 0.02
_SPACING = 1e-4
#: One block in this many of the other axes gives samples enough.
_STRIDE = 4


class Basis:
    """All that it learns is in `state`, under its name. `arrange` must follow any change of that from outside."""

    def __init__(self, name: str, shape: Sequence[int]) -> None:
        self.size = math.prod(shape)
        axes = [length for length in (*shape[:2], math.prod(shape[2:])) if length > 1]
        self._axes = axes if len(axes) > 1 and self.size else []
        #: A vector is sent as it is.
        self.turns = bool(self._axes)
        longest = _BLOCK_OF_LARGE if self.size > _LARGE else _BLOCK
        self._blocks = [math.ceil(length / longest) for length in self._axes]
        self._widths = [math.ceil(length / blocks) for length, blocks in zip(self._axes, self._blocks, strict=True)]
        self._padded = [blocks * width for blocks, width in zip(self._blocks, self._widths, strict=True)]
        self._names = [f"{name}/{axis}" for axis in range(len(self._axes))]
        self._count = math.prod(self._padded) if self._axes else self.size
        self.tiles = math.ceil(self._count / TILE)
        #: The coefficient at each place of the tiles, and each coefficient's place.
        self._order = self._places = torch.empty(0)

    def start(self, state: State, like: Tensor) -> None:
        for name, blocks, width in zip(self._names, self._blocks, self._widths, strict=True):
            state[f"{name}/basis"] = torch.eye(width, dtype=like.dtype, device=like.device).repeat(blocks, 1, 1)
            state[f"{name}/products"] = torch.zeros(blocks, width, width, dtype=torch.float64, device="cpu")
            state[f"{name}/levels"] = torch.zeros(blocks, width, dtype=torch.int16, device="cpu")

    def arrange(self, state: State, device: torch.device) -> NDArray[np.int32]:
        """Put the coefficients into tiles, the largest first. Returns each tile's level above the parameter's."""
        levels = np.zeros([*self._blocks, *self._widths] or self.size, dtype=np.int16)
        for axis, name in enumerate(self._names):
            others = [each for each in range(levels.ndim) if each % len(self._axes) != axis]
            levels += np.expand_dims(state[f"{name}/levels"].cpu().numpy(), others)
        order = np.argsort(-levels.ravel(), kind="stable").astype(np.int32)
        places = np.empty_like(order)
        places[order] = np.arange(self._count, dtype=np.int32)
        # The last tile is filled with its own values, which leaves its scale as it is.
        order = np.concatenate([order, np.resize(order[self._count // TILE * TILE :], -self._count % TILE)])
        self._order, self._places = torch.from_numpy(order).to(device), torch.from_numpy(places).to(device)
        return levels.ravel()[order[TILE // 2 :: TILE]].astype(np.int32)

    def to_tiles(self, state: State, rows: Tensor) -> Tensor:
        """From [k, size] to [k, tiles, TILE]."""
        count = lead = len(rows)
        if self._padded != self._axes:
            padding = [side for old, new in zip(self._axes, self._padded, strict=True) for side in (new - old, 0)]
            rows = F.pad(rows.view(count, *self._axes), padding[::-1])
        # Each product moves its axis to the end, so that nothing has to be transposed in memory.
        for name, blocks, width in zip(self._names, self._blocks, self._widths, strict=True):
            rows = rows.reshape(lead, blocks, width, -1).mT @ state[f"{name}/basis"]
            lead *= blocks
        return rows.reshape(count, self._count).index_select(1, self._order).view(count, self.tiles, TILE)

    def from_tiles(self, state: State, tiles: Tensor) -> Tensor:
        count = len(tiles)
        rows, lead = tiles.flatten(1).index_select(1, self._places), count * math.prod(self._blocks)
        for name, blocks, width in reversed(list(zip(self._names, self._blocks, self._widths, strict=True))):
            lead //= blocks
            rows = state[f"{name}/basis"] @ rows.reshape(lead, blocks, -1, width).mT
        if self._padded != self._axes:
            rows = rows.reshape(count, *self._padded)[(slice(None), *map(slice, self._axes))]
        return rows.reshape(count, self.size)

    def observe(self, state: State, tiles: Tensor, turn: int) -> float:
        """Learn from a sum of decoded gradients, [tiles, TILE]. Returns its mean square."""
        values = tiles.flatten().index_select(0, self._places)
        axes = len(self._axes)
        for axis, name in enumerate(self._names):
            some = [
                slice(turn % _STRIDE, None, _STRIDE) if other != axis and blocks >= _STRIDE else slice(None)
                for other, blocks in enumerate(self._blocks)
            ]
            samples = values.view(*self._blocks, *self._widths)[tuple(some)].movedim((axis, axes + axis), (0, 1))
            samples = _exact(samples).flatten(2)
            state[f"{name}/products"] = state[f"{name}/products"].cpu() + (samples @ samples.mT).cpu()
        exact = _exact(values)
        return float(exact @ exact) / max(1, self.size)

    def turn(self, state: State) -> None:
        """Take the principal directions of what has been observed."""
        for name, width in zip(self._names, self._widths, strict=True):
            products, basis = state[f"{name}/products"].cpu(), state[f"{name}/basis"]
            places = torch.arange(width, dtype=torch.float64, device="cpu")
            means = products.diagonal(dim1=1, dim2=2).mean(1, keepdim=True)
            if not means.any():
                continue
            ramp = torch.where(means > 0, means, means.mean()) * _SPACING * (places + 1) / width
            variances, directions = torch.linalg.eigh(products + torch.diag_embed(ramp))
            # Libraries differ in the sign that they give a direction.
            directions *= torch.where((places + 1).sin() @ directions < 0, -1, 1).unsqueeze(1)
            state[f"{name}/basis"] = (basis.cpu().double() @ directions).to(basis)
            state[f"{name}/products"] = torch.diag_embed(variances * MEMORY)
            state[f"{name}/levels"] = ((variances / variances.mean() + _FLOOR).log2() * OCTAVE).round().short()


def _exact(values: Tensor) -> Tensor:
    return (values.cpu() if values.is_mps else values).to(torch.float64, memory_format=torch.contiguous_format)
