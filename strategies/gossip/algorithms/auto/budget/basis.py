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
_BLOCK, _BLOCK_OF_LARGE, _LARGE = 256, 32, 2**18
_SPACING = 1e-4
#: No direction counts as less than this share of the mean, or it would never be sent and so never be seen to grow.
_FLOOR = 0.02
#: So many blocks of each other axis give samples enough.
_SAMPLED = 2


class Basis:
    """All that it learns is in `state`, under its name. `arrange` must follow any change of that from outside."""

    def __init__(self, name: str, shape: Sequence[int]) -> None:
        self.size = math.prod(shape)
        axes = [length for length in (*shape[:2], math.prod(shape[2:])) if length > 1]
        self._axes = axes if len(axes) > 1 and self.size else []
        #: A vector is sent as it is.
        self.turns = bool(self._axes)
        self.is_large = self.size > _LARGE
        longest = _BLOCK_OF_LARGE if self.is_large else _BLOCK
        self._blocks = [math.ceil(length / longest) for length in self._axes]
        self._widths = [math.ceil(length / blocks) for length, blocks in zip(self._axes, self._blocks, strict=True)]
        self._padded = [blocks * width for blocks, width in zip(self._blocks, self._widths, strict=True)]
        self._names = [f"{name}/{axis}" for axis in range(len(self._axes))]
        #: The shape in which the products leave the coefficients.
        self._layout = [*self._blocks, *self._widths[-1:], *self._widths[:-1]] or [self.size]
        self._count = math.prod(self._layout)
        self.tiles = math.ceil(self._count / TILE)
        #: The coefficient at each place of the tiles, and each coefficient's place.
        self._order = self._places = torch.empty(0)

    def start(self, state: State, like: Tensor) -> None:
        for name, blocks, width in zip(self._names, self._blocks, self._widths, strict=True):
            state[f"{name}/basis"] = torch.eye(width, dtype=like.dtype, device=like.device).repeat(blocks, 1, 1)
            state[f"{name}/products"] = torch.zeros(blocks, width, width, dtype=torch.float64, device="cpu")
            state[f"{name}/levels"] = torch.zeros(blocks, width, dtype=torch.int16, device="cpu")

    def arrange(self, state: State, device: torch.device) -> NDArray[np.int32]:
        """Put coefficients of like size into one tile. Returns each tile's level above the parameter's."""
        axes = len(self._axes)
        levels = np.zeros(self._layout, dtype=np.int16)
        for axis, name in enumerate(self._names):
            others = [each for each in range(2 * axes) if each not in (axis, self._dimension_of(axis))]
            levels += np.expand_dims(state[f"{name}/levels"].cpu().numpy(), others)
        if self.is_large:
            by_rank = levels.reshape(math.prod(self._blocks), -1).T
            return np.resize(by_rank, (self.tiles, TILE)).sum(1, dtype=np.int32) // TILE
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
        # Each product but the last moves its axis to the end, so that the next finds its own in front.
        for name, blocks, width in zip(self._names, self._blocks, self._widths, strict=True):
            rows, basis = rows.reshape(lead, blocks, width, -1), state[f"{name}/basis"]
            rows = basis.mT @ rows if name == self._names[-1] else rows.mT @ basis
            lead *= blocks
        return self._tiled(rows.reshape(count, self._count))

    def from_tiles(self, state: State, tiles: Tensor) -> Tensor:
        count = len(tiles)
        rows, lead = self._untiled(tiles), count * math.prod(self._blocks)
        for name, blocks, width in reversed(list(zip(self._names, self._blocks, self._widths, strict=True))):
            lead //= blocks
            is_last = name == self._names[-1]
            rows = rows.reshape(lead, blocks, width, -1) if is_last else rows.reshape(lead, blocks, -1, width).mT
            rows = state[f"{name}/basis"] @ rows
        if self._padded != self._axes:
            rows = rows.reshape(count, *self._padded)[(slice(None), *map(slice, self._axes))]
        return rows.reshape(count, self.size)

    def observe(self, state: State, tiles: Tensor, turn: int) -> float:
        """Learn from a sum of decoded gradients, [tiles, TILE]. Returns its mean square."""
        values = samples = self._untiled(tiles.unsqueeze(0)).view(self._layout)
        for axis, name in enumerate(self._names):
            strides = [1 if other == axis else max(1, blocks // _SAMPLED) for other, blocks in enumerate(self._blocks)]
            samples = values[tuple(slice(turn % stride, None, stride) for stride in strides)]
            samples = _exact(samples.movedim((axis, self._dimension_of(axis)), (0, 1))).flatten(2)
            state[f"{name}/products"] = state[f"{name}/products"].cpu() + (samples @ samples.mT).cpu()
        exact = _exact(samples).flatten()
        return float(exact @ exact) / max(1, len(exact))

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

    def _dimension_of(self, axis: int) -> int:
        return len(self._axes) + (axis + 1) % len(self._axes)

    def _tiled(self, rows: Tensor) -> Tensor:
        """Sorting is slow, so a tile of a large parameter holds the coefficients of one rank in different blocks."""
        if not self.is_large:
            return rows.index_select(1, self._order).view(len(rows), self.tiles, TILE)
        tiles = rows.new_empty(len(rows), self.tiles * TILE)
        tiles[:, self._count :] = 0
        for row, target in zip(rows, tiles, strict=True):
            target[: self._count].view(-1, math.prod(self._blocks)).copy_(row.view(math.prod(self._blocks), -1).T)
        return tiles.view(len(rows), self.tiles, TILE)

    def _untiled(self, tiles: Tensor) -> Tensor:
        if not self.is_large:
            return tiles.flatten(1).index_select(1, self._places)
        rows = tiles.new_empty(len(tiles), self._count)
        for row, source in zip(rows, tiles.flatten(1), strict=True):
            row.view(math.prod(self._blocks), -1).copy_(source[: self._count].view(-1, math.prod(self._blocks)).T)
        return rows


def _exact(values: Tensor) -> Tensor:
    return (values.cpu() if values.is_mps else values).to(torch.float64, memory_format=torch.contiguous_format)
