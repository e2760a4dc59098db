"""The normalization layers that ResNet, VGG and MobileNet can be built with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from litflock.common.evonorm import EvoNorm, EvoNormS0
from litflock.common.registry import Registry


@dataclass(frozen=True)
class Norm:
    """How to make a norm for a number of channels, and whether it brings its own non-linearity."""

    layer: Callable[[int], nn.Module]
    activates: bool = False

    def activation(self) -> nn.Module:
        """What follows the norm."""
        return nn.Identity() if self.activates else nn.ReLU()


NORMS: Registry[Norm] = Registry(
    "norm",
    {
        "none": Norm(nn.Identity),
        "batch": Norm(nn.BatchNorm2d),
        "group": Norm(partial(nn.GroupNorm, 2)),
        "evonorm": Norm(EvoNorm, activates=True),
        "evonorm-s0": Norm(EvoNormS0, activates=True),
    },
    aliases={"batchnorm": "batch", "bn": "batch", "groupnorm": "group", "gn": "group"},
)
