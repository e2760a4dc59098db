"""A step of many nodes that share a gradient or relay, against plain Lightning with one model on their joined batch."""

import sys
from functools import partial
from statistics import median
from typing import Any

from lightning.pytorch import Callback, Trainer

from litflock.config.parser import command_parser
from litflock.datamodules import SyntheticDataModule
from litflock.lit_models import ImageClassifier
from litflock.scripts.benchmarks.race import Stopwatch, describe_device, race
from litflock.scripts.benchmarks.timing import bare_trainer
from litflock.strategies import GossipStrategy


class _LapsWithLoading(Callback):
    """Each node's batch is collated by itself, which is part of what many nodes cost."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch

    def on_train_epoch_start(self, *_: Any) -> None:
        self._stopwatch.start()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._stopwatch.stop()
        if not trainer.is_last_batch:
            self._stopwatch.start()


def train(config: Any, nodes: int | None, rule: str, stopwatch: Stopwatch) -> None:
    strategy: Any = GossipStrategy(nodes, algorithm=rule, fuse="auto" if config.fuse else False) if nodes else "auto"
    data = SyntheticDataModule(
        batch_size=config.batch_size // (nodes or 1),
        channels=3,
        image_size=config.pixels,
        train_size=config.batch_size * (config.steps + 1),
    )
    module = ImageClassifier(config.network, 10, image_size=config.pixels, lr=0.001, momentum=0.9)
    laps = _LapsWithLoading(stopwatch)
    bare_trainer(accelerator=config.accelerator, strategy=strategy, callbacks=[laps]).fit(module, data)


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark shared_step", __doc__)
    parser.add_argument("--network", type=str, default="resnet20")
    parser.add_argument("--nodes", type=int, nargs="*", default=[16, 256])
    parser.add_argument("--one_hop", type=int, nargs="*", default=[16], help="Rings that run auto:hops=1.")
    parser.add_argument("--batch_size", type=int, default=256, help="Of all nodes together.")
    parser.add_argument("--pixels", type=int, default=32)
    parser.add_argument("--steps", type=int, default=9, help="Timed steps, after one to warm up.")
    parser.add_argument("--fuse", type=bool, default=True)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    config = parser.parse_args(argv)
    print(f"Median step and peak memory of the process, on {describe_device(config.accelerator)}")
    ways: dict[str, tuple[int | None, str]] = {"one plain model": (None, "")}
    ways |= {f"{nodes} nodes": (nodes, "auto") for nodes in config.nodes}
    ways |= {f"{nodes} at one hop": (nodes, "auto:hops=1") for nodes in config.one_hop}
    results = race({name: partial(train, config, *way) for name, way in ways.items()}, config.steps, fresh=True)
    plain = results["one plain model"]
    for name, result in results.items():
        seconds, memory = median(result.seconds), result.peak_bytes
        print(
            f"{name:<18}{seconds:6.3f} s  {seconds / median(plain.seconds):.2f}x   "
            f"{memory / 1e9:.2f} GB  {memory / plain.peak_bytes:.2f}x"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
