"""What a budget costs in accuracy, on 8 simulated sites at α = 0.01. Trains the runs that the record lacks."""

import statistics
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, seed_everything
from torch import nn

from litflock.config.parser import command_parser
from litflock.datamodules import FashionMNISTDataModule, PartitionedDataModule
from litflock.lit_models import ImageClassifier
from litflock.scripts.benchmarks.like_pooled.cases import OPTIMIZERS, POOLED, SEEDS
from litflock.scripts.benchmarks.like_pooled.cifar_images import SmallCifar
from litflock.scripts.benchmarks.like_pooled.record import Record, Result, fill_record, markdown
from litflock.scripts.benchmarks.like_pooled.text import STEPS as TEXT_STEPS
from litflock.scripts.benchmarks.like_pooled.text import text_task
from litflock.scripts.benchmarks.timing import bare_trainer, silence_process
from litflock.strategies import GossipStrategy

NODES, NODE_BATCH = 8, 32
#: By the name in the record. Without a budget, `auto` is pooled training on the same batches.
RULES = {
    POOLED: "auto",
    "2%": "auto:budget=0.02",
    "2%-late": "auto:budget=0.02,delay=1",
    "0.5%": "auto:budget=0.005",
    "4%-exact": "auto:budget=0.04,reference_batch=false",
    "reference": "auto:reference_batch=true",
}
TASKS = [f"{network}/{name}" for network in ("perceptron", "lenet5") for name in ("Adam", "SGD", "Lion")]
TASKS += ["transformer/Adam", "resnet20/SGD"]


class Lion(torch.optim.Optimizer):
    """Chen et al. (2023), without weight decay."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float = 5e-4) -> None:
        super().__init__(parameters, {"lr": lr})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure and closure()
        for group in self.param_groups:
            for each in group["params"]:
                if each.grad is not None:
                    momentum = self.state[each].setdefault("momentum", torch.zeros_like(each))
                    each.detach().sub_(momentum.lerp(each.grad, 0.1).sign_(), alpha=group["lr"])
                    momentum.lerp_(each.grad, 0.01)
        return loss


def perceptron(first: int, second: int) -> nn.Module:
    layers = nn.Linear(784, first), nn.ReLU(), nn.Linear(first, second), nn.ReLU(), nn.Linear(second, 10)
    return nn.Sequential(nn.Flatten(), *layers)


def task_of(task: str, seed: int, config: Any) -> tuple[LightningModule, LightningDataModule, Any, int]:
    """The module, the sites' data, the loader to score on, and the steps."""
    network, optimizer = task.split("/")
    if network == "transformer":
        module, sites = text_task(config.fortunes, pooled=False, held_out=config.held_out)
        return module, sites, sites.test_dataloader(), TEXT_STEPS
    data: LightningDataModule
    options: dict[str, Any] = {"schedule": "cosine", "warmup": 0.05}
    if network == "resnet20":
        data, steps = SmallCifar(config.cifar, 16, NODE_BATCH, config.held_out), 500
        seed_everything(seed, verbose=False)
        module = ImageClassifier(
            network, 10, image_size=16, channels_last=True, lr=0.1, momentum=0.9, weight_decay=5e-4, **options
        )
        scored = data.test_dataloader()
    else:
        data, steps = FashionMNISTDataModule(batch_size=NODE_BATCH, val_split=0.1, drop_last=True), 600
        options["optimizer"] = Lion if optimizer == "Lion" else OPTIMIZERS[optimizer]
        module = ImageClassifier(perceptron(128, 64) if network == "perceptron" else network, **options)
        data.setup("fit" if config.held_out else "test")
        scored = data.val_dataloader() if config.held_out else data.test_dataloader()
    return module, PartitionedDataModule(data, NODES, "dirichlet", {"alpha": 0.01}, seed=seed), scored, steps


def train(task: str, rule: str, seed: int, config: Any) -> Result:
    seed_everything(seed, verbose=False)
    module, sites, scored, steps = task_of(task, seed, config)
    strategy = GossipStrategy(NODES, algorithm=rule)
    bare_trainer(strategy=strategy, max_epochs=-1, max_steps=steps).fit(module, datamodule=sites)
    (scores,) = bare_trainer().test(module, scored, verbose=False)
    score = 100 * scores["test/acc"] if "test/acc" in scores else scores["test/loss"]
    return {"score": round(score, 4), "bytes_sent": max(strategy.bytes_sent)}


def table(record: Record) -> str:
    """The mean over the seeds. In brackets, the mean gap to the pooled runs, and each seed's."""

    def scores(task: str, rule: str) -> dict[int, Any]:
        return {seed: record[name]["score"] for seed in SEEDS if (name := f"{rule}/{task}/seed{seed}") in record}

    def cell(task: str, rule: str) -> str:
        own, pooled, digits = scores(task, rule), scores(task, POOLED), 3 if "transformer" in task else 1
        if not own:
            return ""
        gaps = [score - pooled[seed] for seed, score in own.items() if seed in pooled and rule != POOLED]
        each = ": " + ", ".join(f"{gap:+.{digits}f}" for gap in gaps) if len(gaps) > 1 else ""
        remark = f" ({statistics.fmean(gaps):+.{digits}f}{each})" if gaps else ""
        return f"{statistics.fmean(own.values()):.{digits}f}{remark}".replace("-", "−")

    rules = [rule for rule in RULES if any(scores(task, rule) for task in TASKS)]
    return markdown(["Task", *rules], [[task, *(cell(task, rule) for rule in rules)] for task in TASKS])


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark slow_links.accuracy", __doc__)
    parser.add_argument("--record", type=Path, default=Path("runs/budget-accuracy.json"), help="Keeps finished runs.")
    parser.add_argument("--only", type=str, nargs="*", default=["pooled/*", "2%/*"], help="As '2%%/lenet5/*/seed11'.")
    parser.add_argument("--fortunes", type=Path, default=Path("data/fortunes"), help="One folder for each package.")
    parser.add_argument("--cifar", type=Path, default=Path("data"), help="It holds train/CLASS/ and test/CLASS/.")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(SEEDS), help="Tune on others than these.")
    parser.add_argument("--held_out", type=bool, default=False, help="Score data that is set aside for tuning.")
    config = parser.parse_args(argv)
    silence_process()
    runs = {
        f"{name}/{task}/seed{seed}{'/held-out' * config.held_out}": partial(train, task, rule, seed, config)
        for task in TASKS
        for seed in config.seeds
        for name, rule in RULES.items()
    }
    print(table(fill_record(config.record, runs, config.only)))


if __name__ == "__main__":
    main(sys.argv[1:])
