"""Residual networks (He et al., 2016), for small and for large images."""

from torch import Tensor, nn

from litflock.common.errors import UsageError
from litflock.lit_models.networks.norms import NORMS, Norm

#: Blocks per stage of the four-stage networks. Any other depth is a three-stage network of 6n+2 layers.
IMAGENET_STAGES = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
MAX_DEPTH = 1202


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)


def _shortcut(inputs: int, outputs: int, stride: int, norm: Norm) -> nn.Module | None:
    if stride == 1 and inputs == outputs:
        return None
    return nn.Sequential(_conv(inputs, outputs, 1, stride), norm.layer(outputs))


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int, norm: Norm) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, width, 3, stride), norm.layer(width)
        self.conv2, self.bn2 = _conv(width, width, 3), norm.layer(width)
        self.relu = norm.activation()
        self.downsample = _shortcut(inputs, width, stride, norm)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return self.relu(branch + (x if self.downsample is None else self.downsample(x)))


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int, norm: Norm) -> None:
        super().__init__()
        outputs = width * self.expansion
        self.conv1, self.bn1 = _conv(inputs, width, 1), norm.layer(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride), norm.layer(width)
        self.conv3, self.bn3 = _conv(width, outputs, 1), norm.layer(outputs)
        self.relu = norm.activation()
        self.downsample = _shortcut(inputs, outputs, stride, norm)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.relu(self.bn1(self.conv1(x)))
        branch = self.bn3(self.conv3(self.relu(self.bn2(self.conv2(branch)))))
        return self.relu(branch + (x if self.downsample is None else self.downsample(x)))


class ResNet(nn.Module):
    """ResNet-18, 34, 50, 101 or 152 with torchvision's state-dict keys, or a CIFAR ResNet of depth 6n+2.

    `small_images` gives the former a 3x3 stem that does not shrink the image. The latter always have it.

    >>> sum(parameter.numel() for parameter in ResNet(20).parameters())
    272474
    """

    def __init__(
        self,
        depth: int = 20,
        num_classes: int = 10,
        in_channels: int = 3,
        norm: str = "batch",
        small_images: bool = True,
    ) -> None:
        super().__init__()
        counts, widths, block = _layout(depth)
        kind = NORMS[norm]
        shrink = depth in IMAGENET_STAGES and not small_images
        self.conv1 = _conv(in_channels, widths[0], 7, 2) if shrink else _conv(in_channels, widths[0], 3)
        self.bn1, self.relu = kind.layer(widths[0]), kind.activation()
        self.maxpool = nn.MaxPool2d(3, 2, padding=1) if shrink else None
        self._stages = [f"layer{number + 1}" for number in range(len(counts))]
        channels = widths[0]
        for stage, (count, width) in enumerate(zip(counts, widths, strict=True)):
            blocks = []
            for position in range(count):
                blocks.append(block(channels, width, 2 if stage > 0 and position == 0 else 1, kind))
                channels = width * block.expansion
            self.add_module(self._stages[stage], nn.Sequential(*blocks))
        self.avgpool, self.flatten = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        self.fc = nn.Linear(channels, num_classes)
        self._initialize(branch_scale=sum(counts) ** -0.5 if kind is NORMS["none"] else 1.0)

    def _initialize(self, branch_scale: float) -> None:
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        # Without a norm each block would double the variance, and a deep network would overflow at its first step.
        for module in self.modules():
            if isinstance(module, BasicBlock | Bottleneck):
                last = module.conv3 if isinstance(module, Bottleneck) else module.conv2
                last.weight.detach().mul_(branch_scale)

    def forward(self, x: Tensor) -> Tensor:
        x = self.relu(self.bn1(self.conv1(x)))
        if self.maxpool is not None:
            x = self.maxpool(x)
        for stage in self._stages:
            x = getattr(self, stage)(x)
        return self.fc(self.flatten(self.avgpool(x)))


def _layout(depth: int) -> tuple[tuple[int, ...], tuple[int, ...], type[BasicBlock] | type[Bottleneck]]:
    """Blocks per stage, their widths, and their kind."""
    if depth in IMAGENET_STAGES:
        return IMAGENET_STAGES[depth], (64, 128, 256, 512), Bottleneck if depth >= 50 else BasicBlock
    if not 8 <= depth <= MAX_DEPTH or (depth - 2) % 6:
        raise UsageError(
            f"There is no ResNet of depth {depth}. Choose 18, 34, 50, 101, 152, "
            f"or 6n+2 up to {MAX_DEPTH}, such as 20, 32, 56 or 110."
        )
    return ((depth - 2) // 6,) * 3, (16, 32, 64), BasicBlock
