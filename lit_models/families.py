"""The named modules: `ImageClassifier` with a family's own way to choose the network."""

from typing import Any

from litflock.common.errors import UsageError
from litflock.lit_models.classifier import ImageClassifier
from litflock.lit_models.networks.mobilenet import VERSIONS
from litflock.lit_models.networks.registry import SMALL_IMAGE, find_network


def _network_name(family: str, chosen: str, kwargs: dict[str, Any]) -> str:
    """A checkpoint names its network, so that a family also loads what `ImageClassifier` saved."""
    saved = kwargs.pop("network", chosen)
    if not isinstance(saved, str) or not saved.lower().startswith(family):
        raise UsageError(f"The network {saved!r} is no {family}. Use ImageClassifier for it.")
    return saved


class _Family(ImageClassifier):
    def _usual_weight_decay(self, network: Any, image_size: int | None) -> float:
        return 5e-4 if (image_size or find_network(network).image_size) <= SMALL_IMAGE else 1e-4


class LitLeNet(ImageClassifier):
    """LeNet-5, by default for Fashion-MNIST. Takes `ImageClassifier`'s keywords.

    >>> sum(parameter.numel() for parameter in LitLeNet(lr=0.1, momentum=0.9).parameters())
    61706
    """

    def __init__(self, num_classes: int = 10, **kwargs: Any) -> None:
        name = _network_name("lenet", "lenet5", kwargs)
        super().__init__(network=name, num_classes=num_classes, **kwargs)


class LitResNet(_Family):
    """ResNet. Takes `ImageClassifier`'s keywords; weight decay is 5e-4 for small images and 1e-4 for large ones.

    >>> cifar = LitResNet(20, norm="evonorm")
    >>> imagenet = LitResNet(18, schedule="imagenet")
    >>> LitResNet(18, num_classes=10, image_size=32).network.conv1.kernel_size
    (3, 3)

    Args:
        depth: 18, 34, 50, 101 or 152 (224 pixels unless `image_size` is set), or any other 6n+2 (32 pixels).
        num_classes: By default 10 for small images and 1,000 for large ones.
    """

    def __init__(self, depth: int = 18, num_classes: int | None = None, **kwargs: Any) -> None:
        name = _network_name("resnet", f"resnet{depth}", kwargs)
        super().__init__(network=name, num_classes=num_classes, **kwargs)


class LitVGG(_Family):
    """VGG. Takes `ImageClassifier`'s keywords; weight decay is 5e-4 for small images and 1e-4 for large ones.

    The default norm is `batch` for small images, and `none` for large ones, as in torchvision's `vgg16`.

    >>> LitVGG(11, slim=True, norm="evonorm").network.classifier
    Linear(in_features=128, out_features=10, bias=True)

    Args:
        depth: 11, 13, 16 or 19, for 224 pixels unless `image_size` is set.
        num_classes: By default 10 for small images and 1,000 for large ones.
        slim: The gossip papers' VGG-11 for 32 pixels, with a quarter of the channels.
    """

    def __init__(self, depth: int = 11, num_classes: int | None = None, *, slim: bool = False, **kwargs: Any) -> None:
        if depth not in ((11,) if slim else (11, 13, 16, 19)):
            raise UsageError(f"There is no {'slim ' * slim}VGG-{depth}. Choose 11, or without slim 13, 16 or 19.")
        name = _network_name("vgg", "vgg11-slim" if slim else f"vgg{depth}", kwargs)
        super().__init__(network=name, num_classes=num_classes, **kwargs)


class LitMobileNet(_Family):
    """MobileNet. Takes `ImageClassifier`'s keywords; weight decay is 5e-4 for small images and 1e-4 for large ones.

    >>> LitMobileNet("v2", image_size=32, norm="group").network.classifier[1]
    Linear(in_features=1280, out_features=10, bias=True)

    Args:
        version: `v2`, `v3-large` or `v3-small`, for 224 pixels unless `image_size` is set.
        num_classes: By default 10 for small images and 1,000 for large ones.
    """

    def __init__(self, version: str | int = "v2", num_classes: int | None = None, **kwargs: Any) -> None:
        name = _network_name("mobilenet", VERSIONS[str(version)], kwargs)
        super().__init__(network=name, num_classes=num_classes, **kwargs)
