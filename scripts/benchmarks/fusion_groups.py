"""Forward and backward at each group size, as a ratio to the loop. The rule that picks a size is fitted to this."""

import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from litflock.config.parser import command_parser
from litflock.lit_models.networks import build_network
from litflock.strategies.gossip.execution.fx import FusedNetwork


def loop(network: nn.Module, inputs: Tensor) -> None:
    for batch in inputs:
        _finish(network(batch), list(network.parameters()))


def in_groups(network: nn.Module, inputs: Tensor, size: int) -> Callable[[], None]:
    fused = FusedNetwork(network)
    tensors = {
        name: tensor.detach().expand(size, *tensor.shape).clone().requires_grad_(tensor.requires_grad)
        for name, tensor in network.state_dict(keep_vars=True).items()
    }
    parameters = [tensor for tensor in tensors.values() if tensor.requires_grad]

    def step() -> None:
        for group in inputs.split(size):
            _finish(fused(group, tensors, lambda _: nullcontext()), parameters)

    return step


def _finish(outputs: Tensor, parameters: list[Tensor]) -> None:
    if outputs.requires_grad:
        torch.autograd.grad(outputs.square().mean(), parameters)


def seconds(step: Callable[[], None]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark fusion_groups", __doc__)
    networks = ["lenet5", "resnet20/evonorm", "vgg11-slim/batch"]
    parser.add_argument("--networks", nargs="+", default=networks, help="Each as NAME or NAME/NORM.")
    parser.add_argument("--nodes", type=int, default=8)
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--channels", type=int, default=3)
    parser.add_argument("--image_size", type=int, default=32)
    parser.add_argument("--training", type=bool, default=True, help="False times evaluation on a shared batch.")
    parser.add_argument("--repeats", type=int, default=3)
    config = parser.parse_args(argv)
    inputs = torch.randn(config.nodes, config.batch_size, config.channels, config.image_size, config.image_size)
    inputs = inputs if config.training else inputs[0].expand_as(inputs)
    sizes = [size for size in range(1, config.nodes + 1) if config.nodes % size == 0]
    for text in config.networks:
        name, _, norm = text.partition("/")
        network = build_network(name, 10, config.channels, config.image_size, norm or None).train(config.training)
        with torch.set_grad_enabled(config.training):
            chosen = FusedNetwork(network).group_size(inputs, config.training)
            steps: list[Callable[[], None]] = [partial(loop, network, inputs)]
            steps += [in_groups(network, inputs, size) for size in sizes]
            rounds = [[seconds(step) for step in steps] for _ in range(config.repeats + 1)]
        baseline, *fused = map(min, zip(*rounds[1:], strict=True))
        ratios = "  ".join(f"{size}: {each / baseline:.2f}x" for size, each in zip(sizes, fused, strict=True))
        print(f"{text:<28}loop {baseline:6.3f} s   {ratios}   chosen: {chosen or 'the loop'}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
