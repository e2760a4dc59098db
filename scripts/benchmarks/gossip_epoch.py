"""An epoch of 16 gossiping LeNet-5 nodes, against plain Lightning with one LeNet-5 at batch 512.

Gossip loads, shuffles and normalises its data as it goes. The baseline's batches are ready in memory.
"""

import sys
import tempfile
from functools import partial
from statistics import median
from typing import Any

import lightning as L
import torch
from torch import Tensor

from litflock.config.parser import command_parser
from litflock.datamodules import DirichletDataModule, FashionMNISTDataModule, SyntheticDataModule
from litflock.lit_models import LitLeNet
from litflock.lit_models.networks.lenet import LeNet5
from litflock.scripts.benchmarks.race import EpochLaps, Stopwatch, describe_device, quiet_trainer, race
from litflock.strategies import GossipStrategy
from litflock.strategies.gossip.execution.memory import reuse_freed_memory

NODES, BATCH = 16, 32


class OneLeNet(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = LeNet5()

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def data(config: Any, batch_size: int) -> Any:
    if config.synthetic:
        return SyntheticDataModule(batch_size=batch_size, train_size=config.synthetic)
    return FashionMNISTDataModule(config.data_dir, batch_size)


def one_model(config: Any, folder: str, tuned_allocator: bool, stopwatch: Stopwatch) -> None:
    if tuned_allocator:
        reuse_freed_memory()
    source = data(config, NODES * BATCH)
    source.prepare_data()
    source.setup("fit")
    batches = torch.utils.data.DataLoader([tuple(batch) for batch in source.train_dataloader()], batch_size=None)  # type: ignore[arg-type, var-annotated]
    quiet_trainer(folder, config.accelerator, max_epochs=config.epochs + 1, callbacks=[EpochLaps(stopwatch)]).fit(
        OneLeNet(), batches
    )


def gossip(config: Any, folder: str, fuse: Any, stopwatch: Stopwatch) -> None:
    L.seed_everything(0)
    strategy = GossipStrategy(nodes=NODES, graph="ring", algorithm="qg-gutm", fuse=fuse)
    trainer = quiet_trainer(
        folder, config.accelerator, strategy=strategy, max_epochs=config.epochs + 1, callbacks=[EpochLaps(stopwatch)]
    )
    trainer.fit(LitLeNet(lr=0.1, momentum=0.9), DirichletDataModule(data(config, BATCH), nodes=NODES, alpha=0.1))


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark gossip_epoch", __doc__)
    parser.add_argument("--epochs", type=int, default=3, help="Timed epochs, after one to warm up.")
    parser.add_argument("--data_dir", type=str | None, default=None, help="Where Fashion-MNIST is.")
    parser.add_argument("--synthetic", type=int, default=0, help="Use this many generated images instead.")
    parser.add_argument("--loop", type=bool, default=False, help="Also time gossip with fuse=False.")
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    config = parser.parse_args(argv)
    data(config, BATCH).prepare_data()
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            "one model, batch 512": partial(one_model, config, f"{folder}/plain", False),
            "one model, with gossip's malloc setting": partial(one_model, config, f"{folder}/tuned", True),
            "16 nodes, fused": partial(gossip, config, f"{folder}/fused", "auto"),
        }
        if config.loop:
            contenders["16 nodes, one by one"] = partial(gossip, config, f"{folder}/loop", False)
        results = race(contenders, config.epochs, fresh=True)
    baseline = median(results["one model, batch 512"].seconds)
    print(f"Median epoch (fastest to slowest), on {describe_device(config.accelerator)}")
    for name, result in results.items():
        seconds = median(result.seconds)
        spread = f"({min(result.seconds):.2f} to {max(result.seconds):.2f})"
        print(
            f"{name:<42}{seconds:6.2f} s {spread:<17}{seconds / baseline:5.2f}x  peak {result.peak_bytes / 1e9:.2f} GB"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
