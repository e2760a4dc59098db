"""`BalancedDDPStrategy("auto")` against plain DDP, on two CPU ranks of which one is slower per sample.

python -m litflock.scripts.benchmarks.balanced [--work wait|compute]

With "wait", a rank waits a fixed time per sample, as it would for a GPU. With "compute", it trains a small CNN, and the
slow rank does its passes `--slower` times; that needs two cores that do not slow each other. A run's time includes the
steps in which "auto" still has the wrong shares.
"""

import argparse
import statistics
import time
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from litflock.launching.lightning import quiet_lightning
from litflock.launching.processes import run_on_ranks
from litflock.scripts.benchmarks.timing import keep_to_one_thread
from litflock.strategies.balanced import BalancedDDPStrategy


class Unequal(LightningModule):
    def __init__(self, flags: argparse.Namespace) -> None:
        super().__init__()
        widths = (3, 32, 32) if flags.work == "compute" else ()
        layers = [layer for width in widths for layer in (nn.Conv2d(width, 32, 3, padding=1), nn.ReLU())]
        self.network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32 if widths else 3, 10))
        self.flags, self.seconds = flags, 0.0

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        slower = self.flags.slower if self.global_rank == 1 else 1
        if self.flags.work == "wait":
            time.sleep(slower * len(images) * self.flags.sample_ms / 1000)
        else:
            for _ in range(slower - 1):
                torch.autograd.grad(nn.functional.cross_entropy(self.network(images), labels), list(self.parameters()))
        return nn.functional.cross_entropy(self.network(images), labels)

    def on_train_start(self) -> None:
        self.seconds = -time.perf_counter()

    def on_train_end(self) -> None:
        self.seconds += time.perf_counter()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def seconds_of(strategy: Any, flags: argparse.Namespace) -> float:
    samples = 2 * flags.batch_size * flags.steps
    data = TensorDataset(torch.randn(samples, 3, 16, 16), torch.randint(10, (samples,)))
    module = Unequal(flags)
    with quiet_lightning():
        trainer = Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, barebones=True)
        trainer.fit(module, DataLoader(data, flags.batch_size))
    return module.seconds


def compare(flags: argparse.Namespace) -> str:
    keep_to_one_thread()
    lines, ratios = [], []
    for _ in range(flags.rounds):
        strategy = BalancedDDPStrategy("auto")
        plain, balanced = seconds_of("ddp", flags), seconds_of(strategy, flags)
        ratios.append(plain / balanced)
        shares = " and ".join(f"{share:.2f}" for share in strategy.shares)
        lines.append(f"DDP {plain:.2f} s, balanced {balanced:.2f} s with shares {shares}: {ratios[-1]:.2f}x")
    return "\n".join([*lines, f"Median: {statistics.median(ratios):.2f}x, of at most {(1 + flags.slower) / 2:g}x"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=["wait", "compute"], default="wait")
    parser.add_argument("--sample_ms", type=float, default=0.5, help="What the fast rank waits per sample.")
    parser.add_argument("--slower", type=int, default=3)
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    print(run_on_ranks(compare, 2, parser.parse_args()))


if __name__ == "__main__":
    main()
