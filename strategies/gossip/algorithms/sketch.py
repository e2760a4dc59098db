"""A count sketch (Charikar, Chen and Farach-Colton, 2002): short rows with about the long rows' inner products."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from litflock.strategies.gossip.algorithms.precision import widened


def sketch(rows: Tensor, width: int) -> Tensor:
    """[R, D] as [R, width]. It is linear, the same on every process, and keeps a norm to about `1 / √(2 width)`."""
    rows = widened(rows)
    size = rows.shape[1]
    if size <= width:
        return rows.clone()
    signed = rows * _signs(size, rows.device)
    whole = size - size % width
    return signed[:, :whole].unflatten(1, (-1, width)).sum(1).add_(pad(signed[:, whole:], (0, width - size + whole)))


@lru_cache(maxsize=1)
def _signs(size: int, device: torch.device) -> Tensor:
    bits = torch.randint(2, [size], generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    return bits.mul_(2).sub_(1).to(device, non_blocking=True)
