"""Sums over nodes and over steps need more than 16 bits."""

import torch
from torch import Tensor


def wide_dtype(values: Tensor) -> torch.dtype:
    return torch.promote_types(values.dtype, torch.float32)


def widened(values: Tensor) -> Tensor:
    """A float32 copy of 16-bit values, and any others as they are."""
    return values.to(wide_dtype(values))


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
