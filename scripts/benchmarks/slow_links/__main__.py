"""Time to accuracy on three skewed hosts with throttled links, for a budget and its rivals. Needs root."""

import copy
import os
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from litflock.common.figures import new_figure, save_figure
from litflock.config.parser import command_parser
from litflock.datamodules import FashionMNISTDataModule
from litflock.datamodules.partitioners import dirichlet_partition
from litflock.lit_models import ImageClassifier
from litflock.scripts.benchmarks.hosts import run_module
from litflock.scripts.benchmarks.like_pooled.record import add_to_record, markdown, read_record
from litflock.scripts.benchmarks.slow_links.accuracy import perceptron
from litflock.scripts.benchmarks.slow_links.contenders import SITES, Contender, Meter, fit
from litflock.scripts.benchmarks.timing import bare_trainer, silence_process

SITE_BATCH, POOLED_STEPS, POOLED_LR, POINTS = 64, 400, 0.002, 20
BUDGET, LATE, GENTLE = "auto:budget=0.02", "auto:budget=0.02,delay=1", "diloco:outer_lr=1,outer_momentum=0.5"
# A schedule's length decides when a run gets there, so it is tuned too.
_EVERY_STEP = [(steps, lr) for steps in (200, 300, 400) for lr in (0.002, 0.004, 0.008)]
_ROUNDS = [(200 * local, lr, local) for local in (3, 10) for lr in (0.001, 0.003)]
#: What `--tune` tries. `auto` takes DDP's steps, and so its settings. A delay keeps the budget's.
TRIALS = {
    BUDGET: [Contender(BUDGET, *each) for each in _EVERY_STEP],
    "DDP": [Contender("ddp", *each) for each in _EVERY_STEP],
    "DDP with PowerSGD": [Contender("powersgd", *each, rank=rank) for each in _EVERY_STEP for rank in (4, 16)],
    "fedavg": [Contender("fedavg", *each) for each in _ROUNDS],
    "diloco": [Contender(rule, *each) for each in _ROUNDS for rule in (GENTLE, "diloco")],
}
#: Each one's trial that reached the target in the fewest exchanges with seed 1, or else came closest.
RACERS = {
    BUDGET: Contender(BUDGET, 300, 0.004),
    LATE: Contender(LATE, 300, 0.004),
    "auto": Contender("auto", 300, 0.004),
    "DDP": Contender("ddp", 300, 0.004),
    "DDP with PowerSGD": Contender("powersgd", 300, 0.004, rank=16),
    "fedavg": Contender("fedavg", 2000, 0.003, local_steps=10),
    "diloco": Contender(GENTLE, 2000, 0.003, local_steps=10),
}


class Snapshots(Meter):
    """Keeps the model at the end of some rounds, when all sites hold the same, to be scored after the run."""

    def __init__(self, contender: Contender) -> None:
        super().__init__()
        self._every = max(1, contender.steps // contender.local_steps // POINTS) * contender.local_steps
        self.states: dict[int, dict[str, Tensor]] = {}

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        super().on_train_batch_end()
        if trainer.is_global_zero and len(self.seconds) % self._every == 0:
            self.states[len(self.seconds) - 1] = copy.deepcopy(module.state_dict())


class Task:
    """Fashion-MNIST at α = 0.01, and a perceptron of 536,000 parameters under Adam."""

    def __init__(self, seed: int, held_out: bool) -> None:
        self._seed = seed
        data: Any = FashionMNISTDataModule(batch_size=10_000, val_split=0.1)
        data.setup(None)
        self.train = data.train_dataloader().dataset
        self._images, self._labels = next(iter(data.val_dataloader() if held_out else data.test_dataloader()))
        parts = dirichlet_partition(self.train.targets, SITES, alpha=0.01, seed=seed)
        self.sites: list[Any] = [Subset(self.train, part.tolist()) for part in parts]

    def module(self, lr: float) -> ImageClassifier:
        seed_everything(self._seed, verbose=False)
        return ImageClassifier(perceptron(512, 256), optimizer="adam", lr=lr, schedule="cosine", warmup=0.05)

    @torch.no_grad()
    def accuracy(self, module: LightningModule, state: dict[str, Tensor]) -> float:
        module.load_state_dict(state)
        return round(100 * float((module(self._images).argmax(1) == self._labels).float().mean()), 2)

    def pooled_accuracy(self) -> float:
        module, loader = (
            self.module(POOLED_LR),
            DataLoader(self.train, SITES * SITE_BATCH, shuffle=True, drop_last=True),
        )
        bare_trainer(max_epochs=-1, max_steps=POOLED_STEPS).fit(module, loader)
        return self.accuracy(module, module.state_dict())


def race(config: Any) -> None:
    """On every rank."""
    dist.init_process_group("gloo")
    task = Task(config.seed, config.tune)
    for name in config.only:
        for index, trial in enumerate(TRIALS.get(name, ()) if config.tune else [RACERS[name]]):
            rounds = round(config.length * trial.steps / trial.local_steps)
            contender = replace(trial, steps=rounds * trial.local_steps)
            module, meter = task.module(contender.lr), Snapshots(contender)
            fit(contender, module, task.sites, SITE_BATCH, meter)
            if dist.get_rank() == 0:
                curve = [
                    [round(meter.seconds[at], 2), at + 1, task.accuracy(module, state)]
                    for at, state in meter.states.items()
                ]
                run = {**asdict(contender), "curve": curve, "on_wire": meter.on_wire[-1]}
                add_to_record(config.record, name + f" {index}" * config.tune, run)
    dist.destroy_process_group()


def table(runs: dict[str, Any], target: float) -> str:
    rows = []
    for name, run in runs.items():
        reached = next(
            (f"{seconds:.0f} s, at step {step}" for seconds, step, score in run["curve"] if score >= target), "No"
        )
        seconds, _, score = run["curve"][-1]
        rows.append([name, reached, f"{score:.1f}% after {seconds:.0f} s", f"{run['on_wire'] / 1e6:.0f} MB"])
    return markdown(["Contender", f"Reaches {target:.1f}%", "Ends with", "A site sends"], rows)


def draw(runs: dict[str, Any], target: float, config: Any) -> None:
    figure = new_figure(7.5, 4.4)
    axes = figure.subplots()
    for name, run in runs.items():
        seconds, _, scores = zip(*run["curve"], strict=True)
        axes.plot(seconds, scores, label=name, linewidth=2.6 if "budget" in name else 1.3)
    axes.axhline(target, color="grey", linestyle=":", label="Pooled training, less one point")
    title = f"Three skewed sites at {config.mbps:g} Mbit/s and {config.delay_ms:g} ms: a perceptron on Fashion-MNIST"
    axes.set(
        xlabel="Seconds of training", ylabel="Test accuracy (%)", xlim=0, ylim=(target - 12, target + 2), title=title
    )
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right", fontsize=9)
    save_figure(figure, config.record.with_suffix(".png"))


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark slow_links", __doc__)
    parser.add_argument("--record", type=Path, default=Path("runs/slow-links.json"), help="The picture goes beside it.")
    parser.add_argument("--only", nargs="*", choices=list(RACERS), default=list(RACERS), help="Those to run anew.")
    parser.add_argument("--mbps", type=float, default=100)
    parser.add_argument("--delay_ms", type=float, default=20, help="One way.")
    parser.add_argument("--length", type=float, default=1, help="Make each contender's run so many times as long.")
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument("--tune", type=bool, default=False, help="Simulate all trials, and score held-out data.")
    config = parser.parse_args(argv)
    silence_process()
    if "RANK" in os.environ:
        race(config)
        return
    config.record.parent.mkdir(parents=True, exist_ok=True)
    if config.tune:
        run_module(str(__package__), argv, 1)
    elif config.only:
        run_module(str(__package__), argv, SITES, delay_ms=config.delay_ms, mbps=config.mbps)
    runs: dict[str, Any] = read_record(config.record)
    if "pooled" not in runs:
        runs["pooled"] = Task(config.seed, config.tune).pooled_accuracy()
        add_to_record(config.record, "pooled", runs["pooled"])
    target = runs.pop("pooled") - 1
    print(table(runs, target))
    draw(runs, target, config)


if __name__ == "__main__":
    main(sys.argv[1:])
