"""A gossip step through Trainer.fit, fused and node by node, against a plain loop over separate eager models."""

import sys
import tempfile
from functools import partial
from statistics import median
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from litflock.common.evonorm import EvoNorm
from litflock.config.parser import command_parser
from litflock.datamodules import SyntheticDataModule
from litflock.lit_models import ImageClassifier
from litflock.lit_models.networks import build_network
from litflock.scripts.benchmarks.race import StepLaps, Stopwatch, describe_device, quiet_trainer, race
from litflock.strategies import GossipStrategy

SHAPE = {"num_classes": 10, "in_channels": 3, "image_size": 32}
# Small, so that no network diverges: infinities and denormals would change the timing.
LR = 0.001


def straightforward_evonorm(layer: EvoNorm, x: Tensor) -> Tensor:
    """The formula as one would write it down."""
    grouped = x.reshape(len(x), layer.groups, -1)
    std = (grouped.var(dim=2, correction=0, keepdim=True) + layer.eps).sqrt()
    normalized = ((x * F.hardsigmoid(x)).reshape_as(grouped) / std).reshape_as(x)
    return normalized * layer.weight[:, None, None] + layer.bias[:, None, None]


def plain_loop(config: Any, options: dict[str, Any], name: str, stopwatch: Stopwatch) -> None:
    """No Lightning, no logging and no mixing."""
    networks = [build_network(name, **options).to(config.accelerator) for _ in range(config.nodes)]
    for layer in (layer for network in networks for layer in network.modules() if type(layer) is EvoNorm):
        layer.forward = MethodType(straightforward_evonorm, layer)  # type: ignore[method-assign]
    optimizers = [torch.optim.SGD(network.parameters(), lr=LR, momentum=0.9) for network in networks]
    images = torch.randn(config.nodes, config.batch_size, 3, 32, 32, device=config.accelerator)
    labels = torch.randint(10, images.shape[:2], device=config.accelerator)
    for _ in range(config.steps + 1):
        stopwatch.start()
        for network, optimizer, inputs, targets in zip(networks, optimizers, images, labels, strict=True):
            optimizer.zero_grad()
            F.cross_entropy(network(inputs), targets).backward()
            optimizer.step()
        stopwatch.stop()


def gossip(config: Any, options: dict[str, Any], name: str, folder: str, fuse: Any, stopwatch: Stopwatch) -> bool:
    strategy = GossipStrategy(nodes=config.nodes, graph="ring", algorithm="qg-gutm", fuse=fuse)
    images = config.nodes * config.batch_size * (config.steps + 1)
    data = SyntheticDataModule(batch_size=config.batch_size, channels=3, image_size=32, train_size=images)
    trainer = quiet_trainer(
        f"{folder}/{fuse}", config.accelerator, strategy=strategy, max_epochs=1, callbacks=[StepLaps(stopwatch)]
    )
    trainer.fit(ImageClassifier(name, **options, lr=LR, momentum=0.9), data)
    return strategy.fused


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark gossip_step", __doc__)
    parser.add_argument("--networks", nargs="+", default=["resnet20/evonorm"], help="Each as NAME or NAME/NORM.")
    parser.add_argument("--nodes", type=int, default=16)
    parser.add_argument("--batch_size", type=int, default=32, help="Per node, of 32-pixel colour images.")
    parser.add_argument("--steps", type=int, default=5, help="Timed steps, after one to warm up.")
    parser.add_argument("--plain", type=bool, default=True, help="Whether to time the plain loop too.")
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    config = parser.parse_args(argv)
    print(f"Median step of {config.nodes} nodes, on {describe_device(config.accelerator)}")
    for network in config.networks:
        name, _, norm = network.partition("/")
        options = {**SHAPE, "norm": norm or None}
        with tempfile.TemporaryDirectory() as folder:
            contenders: dict[str, Any] = {
                "auto": partial(gossip, config, options, name, folder, "auto"),
                "fuse=False": partial(gossip, config, options, name, folder, False),
            }
            if config.plain:
                contenders["plain loop"] = partial(plain_loop, config, options, name)
            results = race(contenders, config.steps, fresh=False)
        auto = results.pop("auto")
        seconds = median(auto.seconds)
        line = f"{network:<28}auto ({'fused' if auto.note else 'loop'}) {seconds:6.3f} s"
        for baseline, result in results.items():
            line += f"   {seconds / median(result.seconds):.2f}x {baseline} ({median(result.seconds):.3f} s)"
        print(line, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
