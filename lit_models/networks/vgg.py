"""VGG (Simonyan and Zisserman, 2015), for small and for large images."""

from torch import Tensor, nn

from litflock.common.errors import UsageError
from litflock.lit_models.networks.norms import NORMS

#: Convolutions in each of the five stages.
STAGES = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
WIDTHS = (64, 128, 256, 512, 512)


class VGG(nn.Module):
    """VGG-11, 13, 16 or 19. `slim` has a quarter of the channels, as in the gossip papers.

    For small images, and when slim, one linear layer follows the convolutions. Otherwise the network is
    torchvision's, with its state-dict keys: `vgg16` for `norm="none"` and `vgg16_bn` for `norm="batch"`.

    >>> VGG(11, slim=True, norm="evonorm").classifier
    Linear(in_features=128, out_features=10, bias=True)
    """

    def __init__(
        self,
        depth: int = 11,
        num_classes: int = 10,
        in_channels: int = 3,
        norm: str = "batch",
        small_images: bool = True,
        slim: bool = False,
    ) -> None:
        super().__init__()
        if depth not in STAGES:
            raise UsageError(f"There is no VGG of depth {depth}. Choose 11, 13, 16 or 19.")
        kind, channels = NORMS[norm], in_channels
        layers: list[nn.Module] = []
        for count, full_width in zip(STAGES[depth], WIDTHS, strict=True):
            width = full_width // 4 if slim else full_width
            for _ in range(count):
                layers += [nn.Conv2d(channels, width, 3, padding=1), kind.layer(width), kind.activation()]
                channels = width
            # Rounding up lets a 28-pixel image survive five halvings.
            layers.append(nn.MaxPool2d(2, ceil_mode=small_images))
        self.features = nn.Sequential(*(layer for layer in layers if not isinstance(layer, nn.Identity)))
        one_linear = small_images or slim
        self.avgpool, self.flatten = nn.AdaptiveAvgPool2d(1 if one_linear else 7), nn.Flatten()
        self.classifier = nn.Linear(channels, num_classes) if one_linear else _wide_head(channels * 49, num_classes)
        for module in self.features:
            if isinstance(module, nn.Conv2d) and module.bias is not None:
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
                nn.init.zeros_(module.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.flatten(self.avgpool(self.features(x))))


def _wide_head(features: int, num_classes: int) -> nn.Sequential:
    first, second, last = linears = nn.Linear(features, 4096), nn.Linear(4096, 4096), nn.Linear(4096, num_classes)
    for linear in linears:
        nn.init.normal_(linear.weight, std=0.01)
        nn.init.zeros_(linear.bias)
    return nn.Sequential(first, nn.ReLU(), nn.Dropout(), second, nn.ReLU(), nn.Dropout(), last)
