"""Unfreezing on a ring beside pooled training, and personal layers beside shared ones, on Fashion-MNIST."""

import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.callbacks import BackboneFinetuning
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, DataLoader, Dataset, TensorDataset

from litflock.config.parser import command_parser
from litflock.datamodules import FashionMNISTDataModule, NodeDataModule
from litflock.lit_models.networks import build_network
from litflock.scripts.benchmarks.timing import bare_trainer, silence_process
from litflock.strategies import GossipStrategy

CLASSES = 10
BATCH = 64
RATE = 0.002
Samples = tuple[Tensor, Tensor]


class Classifier(LightningModule):
    def __init__(self, network: str) -> None:
        super().__init__()
        self.backbone = build_network(network, CLASSES, in_channels=1, image_size=32)
        name, self.head = [each for each in self.backbone.named_modules() if isinstance(each[1], nn.Linear)][-1]
        self.backbone.set_submodule(name, nn.Identity())

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))

    def training_step(self, batch: Samples, batch_idx: int) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], RATE)

    def on_train_batch_start(self, batch: Samples, batch_idx: int) -> None:
        # By hand, since Lightning's schedulers know nothing of a group that comes later.
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = RATE * (1 - self.global_step / self.trainer.estimated_stepping_batches)


@dataclass(frozen=True)
class Task:
    network: str
    epochs: int
    seed: int
    train: Samples
    #: For a backbone to learn from first, and for scoring.
    other: Samples
    test: Samples

    def new_module(self) -> Classifier:
        seed_everything(self.seed, verbose=False)
        return Classifier(self.network)

    def fit(
        self, module: Classifier, sites: list[Dataset[Any]], callbacks: Any = None, **options: Any
    ) -> GossipStrategy:
        strategy = GossipStrategy(len(sites), **options)
        data = NodeDataModule(sites, batch_size=BATCH // len(sites))
        bare_trainer(strategy=strategy, max_epochs=self.epochs, callbacks=callbacks).fit(module, datamodule=data)
        return strategy


@torch.no_grad()
def accuracy(module: nn.Module, images: Tensor, labels: Tensor) -> float:
    guesses = torch.cat([module.eval()(each).argmax(1) for each in images.split(250)])
    return 100 * (guesses == labels).float().mean().item()


def unfreezing(task: Task) -> Iterator[tuple[str, float]]:
    """The backbone knows five classes, and is unfrozen after an epoch on ten. Each of 8 sites has two or three."""
    known = task.other[1] < CLASSES // 2
    teacher, first = task.new_module(), TensorDataset(task.other[0][known], task.other[1][known])
    bare_trainer(max_epochs=1).fit(teacher, DataLoader(first, BATCH, shuffle=True))
    order = task.train[1].argsort(stable=True)
    sites: list[Dataset[Any]] = [TensorDataset(task.train[0][part], task.train[1][part]) for part in order.chunk(8)]
    for rule in "pooled", "auto", "auto:hops=1":
        module, callbacks = task.new_module(), [BackboneFinetuning(1)]
        module.backbone.load_state_dict(teacher.backbone.state_dict())
        if rule == "pooled":
            loader = DataLoader[Any](ConcatDataset(sites), BATCH, shuffle=True)
            bare_trainer(max_epochs=task.epochs, callbacks=callbacks).fit(module, loader)
        else:
            task.fit(module, sites, callbacks, graph="ring", algorithm=rule)
        yield f"unfreezing, {rule}", accuracy(module, *task.test)


def by_site(task: Task, change: Callable[[int, Tensor, Tensor], Samples], personal: Any) -> float:
    """The mean over 4 sites, each scored with its own model on its own quarter of the test images."""
    train, test = ([change(site, x[site::4], y[site::4]) for site in range(4)] for x, y in (task.train, task.test))
    strategy = task.fit(task.new_module(), [TensorDataset(*each) for each in train], personal=personal)
    return statistics.fmean(strategy.map_nodes(lambda own: accuracy(own, *test[strategy.current_node or 0])))


def other_names(task: Task) -> Iterator[tuple[str, float]]:
    names = [torch.randperm(CLASSES, generator=torch.Generator().manual_seed(site)) for site in range(4)]
    yield "common names, shared head", by_site(task, lambda site, x, y: (x, y), None)
    yield "other names, personal heads", by_site(task, lambda site, x, y: (x, names[site][y]), ["head"])


def other_contrasts(task: Task) -> Iterator[tuple[str, float]]:
    def change(site: int, images: Tensor, labels: Tensor) -> Samples:
        return images * (0.1, 0.3, 1.0, 3.0)[site], labels

    yield "other contrasts, shared BatchNorm", by_site(task, change, None)
    yield "other contrasts, personal BatchNorm", by_site(task, change, [nn.BatchNorm2d])


def first_samples(loader: Any, count: int) -> Samples:
    images, labels = next(iter(DataLoader(loader.dataset, count, collate_fn=loader.collate_fn)))
    return F.pad(images, [2] * 4, "replicate"), labels


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark fine_tuning", __doc__)
    parser.add_argument("--networks", type=str, nargs="*", default=["resnet8"])
    parser.add_argument("--seeds", type=int, nargs="*", default=[0])
    parser.add_argument("--samples", type=int, default=4096, help="To train on, and as many to score on.")
    parser.add_argument("--epochs", type=int, default=4)
    parts = {each.__name__: each for each in (unfreezing, other_names, other_contrasts)}
    parser.add_argument("--only", type=str, nargs="*", choices=list(parts), default=list(parts))
    config = parser.parse_args(argv)
    silence_process()
    data = FashionMNISTDataModule()
    data.prepare_data()
    data.setup(None)
    images, labels = first_samples(data.train_dataloader(), 2 * config.samples)
    test = first_samples(data.test_dataloader(), config.samples)
    for network in config.networks:
        for seed in config.seeds:
            task = Task(network, config.epochs, seed, (images[::2], labels[::2]), (images[1::2], labels[1::2]), test)
            for name, score in (each for part in config.only for each in parts[part](task)):
                print(f"{network}, seed {seed}, {name}: {score:.1f}%", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
