"""Shorter steps along the few directions of each weight matrix in which late gradients would make the model swing."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from litflock.strategies.gossip.algorithms.auto.means import Means, Statistic
from litflock.strategies.gossip.algorithms.auto.segments import Segments
from litflock.strategies.gossip.algorithms.base import Step
from litflock.strategies.gossip.algorithms.local import WeightMatrix
from litflock.strategies.gossip.algorithms.precision import wide_dtype

#: Two moves in a row count as steady progress if their cosine is above this. Noise alone gives 0.55 at most.
_STEADY = 0.8
#: A lower share of the rate gains nothing, since the other directions are then the sharpest. It is for one direction
#: a matrix, and for several.
_LOWEST_RATE, _LOWEST_RATE_OF_SEVERAL = 1 / 8, 1 / 16
_SAMPLES_IN_A_WINDOW = 4
#: The share of a window over which a node smooths what it hears. The weaker directions turn sooner.
_SMOOTHING, _SMOOTHING_OF_SEVERAL = 2 / 3, 1 / 4
#: The directions travel with the models, so they hold at most one value for this many parameters.
_PARAMETERS_A_VALUE = 8
#: With fewer columns, one direction is too much of the matrix, and cannot be far sharper than the average one.
_FEWEST_COLUMNS = 8
#: A network with more matrices than this gets several directions for each, and twice the room for them.
_SHALLOW = 5
_MOST_DIRECTIONS = 8
_COLUMNS_A_DIRECTION = 4
#: The strength, beside the first direction's, below which one is not told from rounding.
_FAINT = 2e-3
#: The length of the random start of several directions. It is short, so that the first steps outweigh it.
_START = 0.05


def brakable(matrices: Sequence[WeightMatrix], parameters: int) -> list[WeightMatrix]:
    """As many as the messages have room for, the tallest first."""
    by_height = sorted((each for each in matrices if each.columns >= _FEWEST_COLUMNS), key=lambda each: -each.rows)
    values = accumulate(each.columns + 1 for each in by_height)
    return [each for each, total in zip(by_height, values, strict=True) if total * _PARAMETERS_A_VALUE <= parameters]


def rank_for(matrices: Sequence[WeightMatrix], parameters: int) -> int:
    """How many directions of a matrix to brake at most."""
    if len(matrices) <= _SHALLOW:
        return 1
    chosen, room = brakable(matrices, parameters), 2 * parameters // _PARAMETERS_A_VALUE
    ranks = range(1, _MOST_DIRECTIONS + 1)
    return max(rank for rank in ranks if sum(_rank_of(each, rank) * (each.columns + 1) for each in chosen) <= room)


def _rank_of(matrix: WeightMatrix, most: int) -> int:
    return min(most, matrix.columns // _COLUMNS_A_DIRECTION)


class Brake:
    """A layer's inputs mostly point one way, u. Along it the loss curves far more sharply than along any other.

    A delay bounds the curvature that a rate can stand, so u is where a relayed model starts to swing, and it is also
    where a lower rate costs least. Each matrix's step S becomes

        S − (1 − r) (S u) uᵀ

    The nodes find u together, by power iteration on their steps. r starts low, because swings in the first steps do
    lasting harm. It rises to 1 while the matrix moves steadily along u, as it does at a small rate, and falls again
    when two windows in a row move it different ways. All nodes use the mean of their u and of their log r, since
    skewed steps cancel only if all are shortened alike.

    In a deep network the next few directions swing too. With a `rank` above 1 the iteration finds them together, and
    each is braked by no more than it is stronger than the last, so that two of equal strength may swap unnoticed.

    Args:
        window: The exchanges after which noise and swings have changed the direction of a move.
        gain: The factor that makes up for the delay. The less delay, the less there is to brake.
    """

    def __init__(self, matrices: Sequence[WeightMatrix], means: Means, window: int, gain: float, rank: int) -> None:
        self._matrices = matrices
        self._means = means
        self._window = window
        self._has_several = rank > 1
        self._lowest_log_rate = math.log(max(_LOWEST_RATE_OF_SEVERAL if rank > 1 else _LOWEST_RATE, gain**-2))
        self._take = min(1 / (window * (_SMOOTHING_OF_SEVERAL if rank > 1 else _SMOOTHING)), 1)
        self._ranks = [_rank_of(each, rank) for each in matrices]
        by_direction = [each for each in matrices for _ in range(_rank_of(each, rank))]
        self._count = len(by_direction)
        self._sizes = [_rank_of(each, rank) * each.columns for each in matrices]
        self._by_width = Segments([each.columns for each in by_direction])
        self._by_height = Segments([each.rows for each in by_direction])

    def start(self, step: Step) -> None:
        # Any fixed start would be at right angles to some network's inputs, as all ones is to LayerNorm's outputs.
        directions = torch.randn(1, sum(self._sizes), generator=torch.Generator().manual_seed(0), device="cpu")
        directions = self._by_width.unit(directions.to(step.x.device, wide_dtype(step.x), non_blocking=True))
        log_rates = directions.new_full((1, self._count), self._lowest_log_rate)
        own = torch.cat([directions * (_START if self._has_several else 1), log_rates], dim=1).repeat(len(step.x), 1)
        step.state.update(own_brake=own, brake=own.clone(), has_moved=torch.zeros_like(step.x, dtype=torch.uint8))
        step.shared["first_model"] = step.x[0].to(own.dtype, copy=True)

    def statistic(self, step: Step) -> Statistic:
        """Each u, as long as it is strong beside its matrix's first, and then each log r."""
        return Statistic("brake", step.state["own_brake"], wire=torch.float16)

    def shorten(self, step: Step, move: Tensor, exchange: int) -> None:
        """Change `move` [k, D], which is this exchange's step or a multiple of it, in place."""
        has_moved = self._has_moved(step, move, exchange)
        pooled = step.state["brake"]
        heard = self._means.filled_mean(step, self.statistic(step), prior=pooled)
        pooled.lerp_(heard, self._take)
        directions, log_rates = self._halves(pooled)
        if self._has_several:
            directions, strengths = self._orthonormal(directions)
            log_rates = torch.maximum(log_rates, strengths.log_().neg_())
        else:
            directions = self._by_width.unit(directions)
        cuts = directions * self._by_width.spread(log_rates.clamp(max=0).expm1())
        is_sampled = exchange % max(self._window // _SAMPLES_IN_A_WINDOW, 1) == 0
        samples = []
        for matrix, direction, cut in zip(self._views(move), self._rows(directions), self._rows(cuts), strict=True):
            along = direction @ matrix.mT
            if is_sampled:
                samples.append(_to_first_row(_to_first_row(along) @ matrix).flatten(1))
            matrix.baddbmm_(along.mT, cut) if self._has_several else matrix.addcmul_(along.mT, cut)
        move.mul_(has_moved)
        own_directions, own_log_rates = self._halves(step.state["own_brake"])
        if is_sampled:
            sample = torch.cat(samples, dim=1).to(move.dtype)
            if self._has_several:
                sample.add_(directions, alpha=_FAINT)
            # A matrix that stands still must not lose its direction, since power iteration never leaves 0.
            own_directions.copy_(
                torch.where(self._by_width.spread(self._by_width.norm(sample)) > 0, sample, directions)
            )
        if exchange % self._window == 0:
            turn = (1 - self._steadiness(step, directions)).clamp_(min=0)
            own_log_rates.sub_(turn.div_(1 - _STEADY).log_().nan_to_num_()).clamp_(self._lowest_log_rate, 0)

    def _orthonormal(self, directions: Tensor) -> tuple[Tensor, Tensor]:
        """By Gram and Schmidt, within each matrix. Also [k, directions], each one's strength over the last one's."""
        found, strengths = [], []
        for rows in self._rows(directions):
            rows = _to_first_row(rows)
            products = rows @ rows.mT
            # A bound on their rounding, even in TF32, keeps them positive definite.
            products.diagonal(dim1=1, dim2=2).mul_(1 + _FAINT).add_(_FAINT**2 / 100)
            factor = torch.linalg.cholesky_ex(products).L
            found.append(torch.linalg.solve_triangular(factor, rows, upper=False).flatten(1))
            lengths = factor.diagonal(dim1=1, dim2=2)
            strengths.append(lengths / lengths.amin(1, keepdim=True))
        return torch.cat(found, dim=1), torch.cat(strengths, dim=1)

    def _has_moved(self, step: Step, move: Tensor, exchange: int) -> Tensor:
        """[k, D] 0 for a weight that no node is known to train. The brake must not stir what a user's mask holds."""
        has_moved = step.state["has_moved"].bitwise_or_(move.bool().view(torch.uint8))
        if exchange < self._window or exchange % self._window == 0:
            # What other nodes train shows in the model, beyond the rounding of the relayed sums.
            first = step.shared["first_model"]
            has_moved.bitwise_or_((step.x - first).abs_() > first.abs() * torch.finfo(step.x.dtype).eps ** 0.5)
        return has_moved

    def _steadiness(self, step: Step, directions: Tensor) -> Tensor:
        """[k, directions] The cosine between the moves of the last two windows. NaN where either is 0."""
        state = step.state
        position = self._position(step, directions)
        move = self._position(step, state["watched"]) - state["position"] if "watched" in state else position * 0
        last = state.get("last_move", move)
        state.update(watched=directions, position=position, last_move=move)
        return self._by_height.sum(move * last) / self._by_height.norm(move) / self._by_height.norm(last)

    def _position(self, step: Step, directions: Tensor) -> Tensor:
        # A matrix product may round to TF32, which would hide a window's move.
        pairs = zip(self._views(step.x), self._rows(directions), strict=True)
        return torch.cat([(matrix * each).sum(2) for matrix, rows in pairs for each in rows.split(1, dim=1)], dim=1)

    def _views(self, values: Tensor) -> list[Tensor]:
        return [
            values.narrow(1, each.start, each.rows * each.columns).unflatten(1, (each.rows, each.columns))
            for each in self._matrices
        ]

    def _rows(self, directions: Tensor) -> list[Tensor]:
        """[k, rank, columns] for each matrix."""
        parts = zip(directions.split(self._sizes, dim=1), self._ranks, strict=True)
        return [part.unflatten(1, (rank, -1)) for part, rank in parts]

    def _halves(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return values[:, : -self._count], values[:, -self._count :]


def _to_first_row(rows: Tensor) -> Tensor:
    """[k, rank, length] in units of the first row's norm, or 0 where that is 0."""
    norm = torch.linalg.vector_norm(rows[:, :1], dim=2, keepdim=True)
    return rows / norm.clamp_(min=torch.finfo(rows.dtype).tiny ** 0.5)
