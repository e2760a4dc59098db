"""EvoNorm layers, shared by the networks that use them and by the fusion that has tuned forms of them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litflock.common.errors import UsageError


def evonorm(inputs: Tensor, weight: Tensor, bias: Tensor, slope: Tensor | None, groups: int, eps: float) -> Tensor:
    """`EvoNorm` as a function, or `EvoNormS0` if there is a slope."""
    # Two means are several times faster than `var` on a CPU. In float16 the squares could overflow.
    grouped = inputs.unflatten(1, (groups, -1)).to(torch.promote_types(inputs.dtype, torch.float32))
    deviations = grouped - grouped.mean((3, 4), keepdim=True).mean(2, keepdim=True)
    variance = (deviations * deviations).mean((3, 4)).mean(2, keepdim=True)
    scale = (torch.rsqrt(variance + eps) * weight.view(groups, -1)).flatten(1)
    if slope is None:
        activated = F.hardswish(inputs)
    else:
        activated = inputs * torch.sigmoid(inputs * slope.to(inputs.dtype)[:, None, None])
    return torch.addcmul(bias.to(inputs.dtype)[:, None, None], activated, scale.to(inputs.dtype)[:, :, None, None])


class EvoNorm(nn.Module):
    """The gossip papers' EvoNorm, which stands for a norm and its ReLU together, and keeps no batch statistics.

    `x * hardsigmoid(x) / sqrt(var + eps) * weight + bias`, with the biased variance per sample and channel group.

    >>> EvoNorm(16)(torch.randn(2, 16, 4, 4)).shape
    torch.Size([2, 16, 4, 4])
    """

    slope: nn.Parameter | None

    def __init__(self, channels: int, groups: int = 8, eps: float = 1e-5) -> None:
        super().__init__()
        if groups < 1 or channels % groups:
            raise UsageError(f"{channels} channels do not split into {groups} groups. Choose groups that divide them.")
        self.channels, self.groups, self.eps = channels, groups, eps
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_parameter("slope", None)

    def forward(self, inputs: Tensor) -> Tensor:
        return evonorm(inputs, self.weight, self.bias, self.slope, self.groups, self.eps)

    def extra_repr(self) -> str:
        return f"{self.channels}, groups={self.groups}, eps={self.eps}"


class EvoNormS0(EvoNorm):
    """EvoNorm-S0 as published (Liu et al., 2020): `sigmoid(slope * x)`, with a learnt slope, for `hardsigmoid(x)`.

    >>> EvoNormS0(16)(torch.randn(2, 16, 4, 4)).shape
    torch.Size([2, 16, 4, 4])
    """

    def __init__(self, channels: int, groups: int = 8, eps: float = 1e-5) -> None:
        super().__init__(channels, groups, eps)
        self.slope = nn.Parameter(torch.ones(channels))
