"""Makes a network for colour images take another number of channels."""

from torch import nn


def with_input_channels(network: nn.Module, channels: int) -> nn.Module:
    """Give the network's first convolution `channels` inputs, in place, with fresh weights of the same spread."""
    first = next(module for module in network.modules() if isinstance(module, nn.Conv2d))
    if first.in_channels != channels:
        old = first.weight.detach()
        first.weight = nn.Parameter(old.new_empty(len(old), channels, *first.kernel_size).normal_() * old.std())
        first.in_channels = channels
    return network
