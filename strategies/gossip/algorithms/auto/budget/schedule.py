"""Spreads a step's bytes over the tiles of all layers, by what each gains from them.

It is reverse water-filling: the tiles above one threshold are sent, with more bits the further above it they are. All
nodes must come to the same plan without a word, so there is only arithmetic on whole numbers here.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from litflock.strategies.gossip.algorithms.auto.budget.tiles import FEWEST_BITS, MOST_BITS, bytes_of

#: A level is the logarithm of a variance, in these steps for each factor of 2.
OCTAVE = 8
#: What waiting twice as long is worth, in twelfths of an octave.
_WORTH_OF_AGE = 20


class Plan(NamedTuple):
    """What is sent of one part of the model."""

    #: [nodes, count] The tiles that each node sums. A place that is left over holds the number after the last tile's.
    tiles: NDArray[np.int64]
    #: [count] The same for all nodes, and never rising.
    bits: NDArray[np.int64]


def plans_for(
    levels: NDArray[np.int32], ages: NDArray[np.int32], parts: Sequence[slice], nodes: int, size: int
) -> list[Plan]:
    """Each node's tiles take at most `size` bytes. `ages` count the steps since a tile was sent, from 1."""
    needs = (levels + _level_of(ages) * _WORTH_OF_AGE // 12).astype(np.int16)
    orders = [np.argsort(-needs[part], kind="stable") + part.start for part in parts]
    firsts = [order[::nodes] for order in orders]
    bits = _bits_within(size, needs[np.concatenate(firsts)].astype(np.int64))
    plans = []
    for order, own in zip(orders, np.split(bits, np.cumsum([len(each) for each in firsts[:-1]])), strict=True):
        tiles = np.full(np.count_nonzero(own) * nodes, len(levels))
        tiles[: len(order)] = order[: len(tiles)]
        plans.append(Plan(np.ascontiguousarray(tiles.reshape(-1, nodes).T), own[own > 0]))
    return plans


def _bits_within(size: int, needs: NDArray[np.int64]) -> NDArray[np.int64]:
    needs = needs - needs.min()
    counts = np.bincount(needs)
    every_need = np.arange(len(counts))
    too_low, threshold = -2 * OCTAVE * MOST_BITS, len(counts)
    while threshold - too_low > 1:
        middle = (too_low + threshold) // 2
        fits = counts @ bytes_of(_bits_at(every_need - middle)) <= size
        too_low, threshold = (too_low, middle) if fits else (middle, threshold)
    bits, more = _bits_at(every_need - threshold), _bits_at(every_need - too_low)
    # What is left goes to the first of those that a lower threshold would serve.
    added = np.cumsum((bytes_of(more) - bytes_of(bits))[needs])
    return np.where(added <= size - counts @ bytes_of(bits), more[needs], bits[needs])


def _bits_at(height: NDArray[np.int64]) -> NDArray[np.int64]:
    """Five more bits for 256 times the variance. Plain rate-distortion gives four, but the loss is steeper there."""
    return np.where(height >= 0, np.minimum(FEWEST_BITS + 5 * height // (8 * OCTAVE), MOST_BITS), 0)


def _level_of(numbers: NDArray[np.int32]) -> NDArray[np.int32]:
    """A float's exponent and first three digits, since `log2` may round otherwise on another machine."""
    return (numbers.astype(np.float32).view(np.int32) >> 20) - 127 * OCTAVE
