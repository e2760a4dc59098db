"""Plain `nn.Module` networks, which need no Lightning and which `torch.fx` can trace."""

from litflock.common.evonorm import EvoNorm, EvoNormS0
from litflock.lit_models.networks.lenet import LeNet5
from litflock.lit_models.networks.norms import NORMS
from litflock.lit_models.networks.registry import NETWORKS, build_network
from litflock.lit_models.networks.resnet import ResNet
from litflock.lit_models.networks.vgg import VGG

__all__ = ["NETWORKS", "NORMS", "VGG", "EvoNorm", "EvoNormS0", "LeNet5", "ResNet", "build_network"]
