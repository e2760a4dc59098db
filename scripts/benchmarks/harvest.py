"""How much idle time the harvester fills, and what that costs the foreground.

python -m litflock.scripts.benchmarks.harvest [--strategy burst|ddp|gossip]

Blocks of steps with and without harvesting alternate, so that a drift in the machine's speed falls on both. A second
run with no harvester gives the weights to compare. Under DDP and gossip, rank 0 sleeps, as if on a slower machine.
"""

import argparse
import statistics
import tempfile
import time
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from litflock import strategies
from litflock.callbacks import IdleHarvester
from litflock.launching.processes import run_on_ranks
from litflock.lit_models.classifier import ImageClassifier
from litflock.scripts.benchmarks.burst import fit

WARMUP_STEPS, MEASURE_STEPS, BLOCK = 10, 20, 10
SLOW_RANK_SECONDS = 0.02


class SlowFirstRank(Callback):
    reads_weights = False

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        if trainer.is_global_zero:
            time.sleep(SLOW_RANK_SECONDS)


class Alternate(Callback):
    reads_weights = False

    def __init__(self, harvester: IdleHarvester) -> None:
        self.harvester = harvester

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        self.harvester.paused = is_paused(trainer.global_step)


def is_paused(step: int) -> bool:
    return step >= WARMUP_STEPS + MEASURE_STEPS and step // BLOCK % 2 == 0


def run(flags: argparse.Namespace, *callbacks: Callback) -> tuple[dict[str, torch.Tensor], list[float]]:
    """The weights, and the times of the steps after the measuring."""
    strategy: Any
    if flags.strategy == "burst":
        strategy, slow = strategies.BurstParallelStrategy(widths=[flags.devices, 1]), []
    else:
        strategy = "ddp" if flags.strategy == "ddp" else strategies.GossipStrategy(graph="full", algorithm="dsgd")
        slow = [SlowFirstRank()]
    module, seconds = fit(flags, strategy, WARMUP_STEPS + MEASURE_STEPS + flags.steps, *slow, *callbacks)
    return module.state_dict(), seconds[-flags.steps :]


def compare(flags: argparse.Namespace) -> str:
    background = ImageClassifier(flags.background, 10, in_channels=3, image_size=flags.image_size, lr=0.01)
    with tempfile.TemporaryDirectory() as folder:
        harvester = IdleHarvester(background, warmup_steps=WARMUP_STEPS, measure_steps=MEASURE_STEPS, dirpath=folder)
        weights, seconds = run(flags, harvester, Alternate(harvester))
    plain, _ = run(flags)
    steps = list(enumerate(seconds, WARMUP_STEPS + MEASURE_STEPS))
    alone, harvesting = (statistics.fmean(t for step, t in steps if is_paused(step) == off) for off in (True, False))
    report, waiting = harvester.report, harvester.report["ranks"][-1]
    filled, idle = report["filled_ms_per_step"], report["idle_ms_per_step"]
    return (
        f"foreground: {1e3 * alone:.1f} -> {1e3 * harvesting:.1f} ms a step ({harvesting / alone - 1:+.1%})\n"
        f"filled: {filled:.1f} of {idle:.1f} idle ms a step ({filled / idle:.0%}), {waiting['back_offs']} back-offs\n"
        f"background: {report['background_images_per_step']:.1f} images a step, "
        f"loss {waiting['background_first_loss']:.2f} -> {waiting['background_last_loss']:.2f}\n"
        f"weights identical: {all(torch.equal(plain[key], weights[key]) for key in plain)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", choices=["burst", "ddp", "gossip"], default="burst")
    parser.add_argument("--arch", default="vgg11-slim")
    parser.add_argument("--background", default="resnet8")
    parser.add_argument("--image_size", type=int, default=32)
    parser.add_argument("--global_batch", type=int, default=64)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=120)
    flags = parser.parse_args()
    print(run_on_ranks(compare, flags.devices, flags))


if __name__ == "__main__":
    main()
