"""Sums and norms over runs of columns, such as the directions of several matrices laid end to end."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


class Segments:
    """For [k, sum of `lengths`]. Sums are taken in a fixed order, also on a GPU."""

    def __init__(self, lengths: Sequence[int]) -> None:
        sizes = torch.tensor(lengths, device="cpu")
        self._indices = [
            torch.arange(sum(lengths), device="cpu"),
            sizes.cumsum(0) - sizes,
            torch.repeat_interleave(sizes),
        ]

    def sum(self, values: Tensor) -> Tensor:
        columns, starts, _ = self._on(values)
        return embedding_bag(columns, values.T.contiguous(), starts, mode="sum").T

    def norm(self, values: Tensor) -> Tensor:
        return self.sum(values.square()).sqrt_()

    def spread(self, per_segment: Tensor) -> Tensor:
        return per_segment.index_select(1, self._on(per_segment)[2])

    def unit(self, values: Tensor) -> Tensor:
        """Each run with a length of 1, or of 0 if it is all 0."""
        return values / self.spread(self.norm(values).clamp_(min=torch.finfo(values.dtype).tiny ** 0.25))

    def _on(self, like: Tensor) -> list[Tensor]:
        self._indices = [each.to(like.device, non_blocking=True) for each in self._indices]
        return self._indices
