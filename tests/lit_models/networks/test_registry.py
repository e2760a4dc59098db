import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision import models

from litflock.common.errors import UsageError
from litflock.lit_models.networks import NETWORKS, NORMS, EvoNorm, EvoNormS0, build_network

SMALL = ["resnet8", "vgg11-slim", "mobilenet_v2", "mobilenet_v3_small"]
SHARED_WITH_TORCHVISION = [name for name in NETWORKS if NETWORKS[name].norms and name in models.list_models()]


def shapes(network):
    return {key: value.shape for key, value in network.state_dict().items()}


@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        ("lenet5", {}, 61_706),
        ("resnet20", {}, 272_474),
        ("resnet20", {"norm": "evonorm"}, 272_474),
        ("resnet56", {}, 855_770),
        ("resnet18", {"image_size": 32}, 11_173_962),
        ("vgg11", {"image_size": 32}, 9_231_114),
        ("vgg11-slim", {"norm": "none"}, 578_410),
        ("mobilenet_v2", {"image_size": 32}, 2_236_682),
    ],
)
def test_parameter_counts(name, options, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in build_network(name, **options).parameters()) == count


@pytest.mark.parametrize("name", SHARED_WITH_TORCHVISION)
def test_large_networks_have_torchvisions_keys_and_shapes(name):
    with torch.device("meta"):
        assert shapes(build_network(name)) == shapes(models.get_model(name))
        if name.startswith("vgg"):
            assert shapes(build_network(name, norm="batch")) == shapes(models.get_model(f"{name}_bn"))


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_resnets_give_torchvisions_logits(name):
    ours, theirs, images = build_network(name), models.get_model(name), torch.randn(2, 3, 65, 65)
    ours.load_state_dict(theirs.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(ours(images), theirs(images))


def test_the_large_vgg_has_torchvisions_layers():
    def layers(network):
        leaves = [module for module in network.modules() if not list(module.children())]
        return [repr(leaf).replace("inplace=True", "") for leaf in leaves if not isinstance(leaf, nn.Flatten)]

    with torch.device("meta"):
        ours, theirs = layers(build_network("vgg11", norm="batch")), layers(models.vgg11_bn())
    assert ours == [layer.replace("output_size=(7, 7)", "output_size=7") for layer in theirs]


def test_resnet_convolutions_start_as_in_the_paper():
    torch.manual_seed(0)
    for conv in (module for module in build_network("resnet20").modules() if isinstance(module, nn.Conv2d)):
        expected = (2 / (conv.kernel_size[0] ** 2 * conv.out_channels)) ** 0.5
        assert conv.weight.std().item() == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", SMALL)
def test_small_networks_trace_and_use_every_parameter(name, norm):
    network = build_network(name, num_classes=7, in_channels=1, image_size=28, norm=norm).eval()
    images = torch.randn(2, 1, 28, 28)
    logits = torch.fx.symbolic_trace(network)(images)
    torch.testing.assert_close(logits, network(images))
    assert logits.shape == (2, 7)
    logits.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    kinds = {type(module) for module in network.modules()}
    assert kinds & {nn.BatchNorm2d, nn.GroupNorm, EvoNorm, EvoNormS0} == {type(NORMS[norm].layer(8))} - {nn.Identity}


@pytest.mark.parametrize("name", SMALL[:3])
def test_evonorm_replaces_the_relus_too(name):
    network = build_network(name, image_size=32, norm="evonorm")
    assert not any(isinstance(module, nn.ReLU | nn.ReLU6) for module in network.modules())


@pytest.mark.parametrize("name", ["resnet110", "resnet50", "vgg19", "mobilenet_v2"])
def test_without_a_norm_the_signal_neither_explodes_nor_dies(name):
    torch.manual_seed(0)
    with torch.no_grad():
        logits = build_network(name, image_size=32, norm="none").eval()(torch.randn(2, 3, 32, 32))
    assert 1e-4 < logits.std(dim=0).mean() < 10


def test_the_small_mobilenet_keeps_a_4_by_4_map():
    assert build_network("mobilenet_v2", image_size=32).features(torch.randn(2, 3, 32, 32)).shape[2:] == (4, 4)


@pytest.mark.parametrize("layer", [EvoNorm, EvoNormS0])
def test_evonorms_follow_their_formulas(layer):
    norm, x = layer(16).double(), torch.randn(3, 16, 5, 5, dtype=torch.float64) * 3
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    expected = torch.empty_like(x)
    for sample in range(3):
        for channel in range(16):
            group, own = x[sample, channel // 2 * 2 : channel // 2 * 2 + 2], x[sample, channel]
            gate = F.hardsigmoid(own) if layer is EvoNorm else torch.sigmoid(norm.slope[channel] * own)
            deviation = (((group - group.mean()) ** 2).mean() + 1e-5).sqrt()
            expected[sample, channel] = own * gate / deviation * norm.weight[channel] + norm.bias[channel]
    torch.testing.assert_close(norm(x), expected)


def test_another_torchvision_network_follows_the_data():
    network = build_network("squeezenet1_1", num_classes=7, in_channels=1, image_size=32)
    assert network(torch.randn(2, 1, 32, 32)).shape == (2, 7)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet21", {}, "no ResNet of depth 21"),
        ("lenett5", {}, "Did you mean 'lenet5'"),
        ("resnet20", {"norm": "layer"}, "Unknown norm"),
        ("lenet5", {"norm": "batch"}, "no choice of norm"),
        ("lenet5", {"image_size": 8}, "at least 12 pixels"),
        ("lenet5", {"num_classes": 0}, "num_classes must be at least 1"),
        ("lenet5", {"colour": "red"}, "colour"),
        ("squeezenet1_1", {"image_size": 8}, "made for images of 224 pixels"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(UsageError, match=message):
        build_network(name, **options)
