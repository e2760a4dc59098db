"""torchvision's MobileNets, with a choice of norm and with fewer early strides for small images."""

from typing import Any

from torch import nn
from torchvision import models
from torchvision.ops import Conv2dNormActivation

from litflock.common.registry import Registry
from litflock.lit_models.networks.norms import NORMS, Norm
from litflock.lit_models.networks.stem import with_input_channels

VERSIONS: Registry[str] = Registry(
    "MobileNet version",
    {"v2": "mobilenet_v2", "v3-large": "mobilenet_v3_large", "v3-small": "mobilenet_v3_small"},
    aliases={"2": "v2", "3": "v3-large", "v3": "v3-large"},
)


def mobilenet(
    version: str = "v2",
    num_classes: int = 10,
    in_channels: int = 3,
    norm: str = "batch",
    small_images: bool = True,
    **options: Any,
) -> nn.Module:
    """MobileNet V2 (Sandler et al., 2018) or V3 (Howard et al., 2019), with torchvision's state-dict keys.

    `options`, such as `width_mult` and `dropout`, go to torchvision.
    """
    network = with_input_channels(models.get_model(VERSIONS[version], num_classes=num_classes, **options), in_channels)
    if small_images:
        strided = [conv for conv in network.modules() if isinstance(conv, nn.Conv2d) and conv.stride == (2, 2)]
        for conv in strided[:2]:
            conv.stride = (1, 1)
    if NORMS[norm] is not NORMS["batch"]:
        for block in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
            _replace_norms(block, NORMS[norm])
    return network


def _replace_norms(block: nn.Sequential, norm: Norm) -> None:
    for position, layer in enumerate(list(block)):
        if not isinstance(layer, nn.BatchNorm2d):
            continue
        block[position] = norm.layer(layer.num_features)
        activated = isinstance(block, Conv2dNormActivation) and position + 1 < len(block)
        if activated and norm.activates:
            block[position + 1] = nn.Identity()
        conv = block[position - 1]
        if norm is NORMS["none"] and isinstance(conv, nn.Conv2d):
            # torchvision scales by fan-out, which shrinks a depthwise layer's signal and leaves the norm to restore it.
            nn.init.kaiming_normal_(conv.weight, mode="fan_in", nonlinearity="relu" if activated else "linear")
