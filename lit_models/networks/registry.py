"""Networks by name: litflock's own families, and every other torchvision classifier."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torchvision import models

from litflock.common.errors import UsageError
from litflock.common.registry import Registry
from litflock.lit_models.networks.lenet import LeNet5
from litflock.lit_models.networks.mobilenet import VERSIONS, mobilenet
from litflock.lit_models.networks.norms import NORMS
from litflock.lit_models.networks.pretrained import load_pretrained
from litflock.lit_models.networks.resnet import IMAGENET_STAGES, ResNet
from litflock.lit_models.networks.stem import with_input_channels
from litflock.lit_models.networks.vgg import STAGES, VGG

#: Images of up to this many pixels a side get the networks that shrink them less.
SMALL_IMAGE = 64


@dataclass(frozen=True)
class Network:
    """A way to build a network, and the images that it expects unless told otherwise."""

    build: Callable[..., nn.Module]
    image_size: int = 224
    in_channels: int = 3
    #: The default norm for small and for large images. None where the network has no choice of norm.
    norms: tuple[str, str] | None = None


def _torchvision(name: str, num_classes: int, in_channels: int, image_size: int, **options: Any) -> nn.Module:
    if name in ("googlenet", "inception_v3"):
        options = {"init_weights": True, **options}
    if name.startswith("vit_"):
        options = {"image_size": image_size, **options}
    usual_size = NETWORKS[name].image_size
    try:
        network = with_input_channels(models.get_model(name, num_classes=num_classes, **options), in_channels)
        if image_size != usual_size:
            # In training mode, where the auxiliary heads run, and on a copy, whose statistics may change.
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                copy.deepcopy(network)(torch.zeros(2, in_channels, image_size, image_size))
    except (RuntimeError, AssertionError) as error:
        if image_size == usual_size:
            raise
        raise UsageError(
            f"{name} is made for images of {usual_size} pixels and fails on {image_size} ({error}). "
            "Use that size, or a ResNet, VGG or MobileNet."
        ) from None
    return network


def _resnet(depth: int) -> Network:
    return Network(partial(ResNet, depth), 224 if depth in IMAGENET_STAGES else 32, norms=("batch", "batch"))


_OWN = {
    "lenet5": Network(LeNet5, image_size=28, in_channels=1),
    **{f"resnet{depth}": _resnet(depth) for depth in (20, 32, 44, 56, 110, *IMAGENET_STAGES)},
    "vgg11-slim": Network(partial(VGG, 11, slim=True), image_size=32, norms=("batch", "batch")),
    **{f"vgg{depth}": Network(partial(VGG, depth), norms=("batch", "none")) for depth in STAGES},
    **{name: Network(partial(mobilenet, version), norms=("batch", "batch")) for version, name in VERSIONS.items()},
}
_OTHERS = {
    name: Network(partial(_torchvision, name), image_size=299 if name == "inception_v3" else 224)
    for name in models.list_models(module=models)
    if name not in _OWN
}
NETWORKS: Registry[Network] = Registry(
    "network",
    _OWN | _OTHERS,
    aliases={"lenet": "lenet5", "mobilenet": "mobilenet_v2", "mobilenetv2": "mobilenet_v2"},
)


def find_network(name: str) -> Network:
    """The entry for `name`, which may also be a ResNet of any valid depth, such as `resnet8`."""
    if name not in NETWORKS and (match := re.fullmatch(r"resnet-?(\d{1,6})", name.strip().lower())):
        return _resnet(int(match[1]))
    return NETWORKS[name]


def build_network(
    name: str,
    num_classes: int | None = None,
    in_channels: int | None = None,
    image_size: int | None = None,
    norm: str | None = None,
    pretrained: bool | str = False,
    **options: Any,
) -> nn.Module:
    """Build a network by name. What is left out takes the network's usual value.

    That is 10 classes for small images and 1,000 for large ones. `options` go to the network's constructor.

    >>> build_network("resnet20", num_classes=100, norm="evonorm").fc
    Linear(in_features=64, out_features=100, bias=True)
    """
    entry = find_network(name)
    image_size = entry.image_size if image_size is None else image_size
    small = image_size <= SMALL_IMAGE
    shape = {
        "num_classes": (10 if small else 1000) if num_classes is None else num_classes,
        "in_channels": entry.in_channels if in_channels is None else in_channels,
    }
    for key, value in {**shape, "image_size": image_size}.items():
        if value < 1:
            raise UsageError(f"{key} must be at least 1, not {value}.")
    if entry.norms is not None:
        options = {"norm": norm or entry.norms[0 if small else 1], "small_images": small, **options}
    elif norm is None or (entry.build is LeNet5 and NORMS.canonical(norm) == "none"):
        options = {"image_size": image_size, **options}
    else:
        raise UsageError(f"{name} has no choice of norm. Leave norm out, or use a ResNet, VGG or MobileNet.")
    try:
        network = entry.build(**shape, **options)
    except TypeError as error:
        raise UsageError(f"Cannot build {name}: {error}. Check the network's options.") from error
    if pretrained:
        load_pretrained(network, NETWORKS.canonical(name) if name in NETWORKS else name, pretrained)
    return network
