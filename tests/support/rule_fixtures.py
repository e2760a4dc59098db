"""Small float64 problems on which update rules run through a real Trainer."""

import lightning.pytorch as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from litflock.datamodules.nodes import NodeDataModule
from litflock.strategies import GossipStrategy
from litflock.strategies.gossip.algorithms import ALGORITHMS

#: The rules that work in rounds have tests of their own.
GOSSIP_RULES = [name for name, entry in ALGORITHMS.items() if ".federated." not in entry.rule.__module__]


def trainer_for(strategy, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return L.Trainer(strategy=strategy, accelerator="cpu", precision="64-true", **{"devices": 1, **quiet, **options})


class Quadratic(L.LightningModule):
    """The loss of the sample (h, c) is ½ Σ h (x − c)². `rates` has one learning rate per step."""

    def __init__(self, x0, rates, optimizer=torch.optim.SGD, **options):
        super().__init__()
        self.x = nn.Parameter(torch.tensor(x0, dtype=torch.float64))
        self.rates, self.optimizer, self.options = rates, optimizer, options

    def training_step(self, batch, _):
        h, c = batch
        return (h * (self.x - c) ** 2).sum() / 2

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters(), lr=1.0, **self.options)
        rates = [*self.rates, 0]
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rates[step])
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Trajectory(L.Callback):
    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, *_):
        self.steps.append(trainer.strategy.map_nodes(lambda module: module.x.tolist()))


def problem(nodes, size=3):
    """Curvatures and optima that differ between nodes, and a start."""
    random = np.random.default_rng(nodes)
    return random.uniform(0.5, 2, (nodes, size)), random.normal(0, 2, (nodes, size)), random.normal(size=size)


def fit_quadratic(h, c, module, *, devices=1, callbacks=(), algorithm="dsgd", **options):
    steps = len(module.rates)
    pairs = zip(torch.tensor(np.array(h)), torch.tensor(np.array(c)), strict=True)
    data = NodeDataModule([TensorDataset(a.repeat(steps, 1), b.repeat(steps, 1)) for a, b in pairs], batch_size=1)
    strategy = GossipStrategy(nodes=len(h), algorithm=algorithm, **{"graph": "ring", **options})
    trainer_for(strategy, max_epochs=1, devices=devices, callbacks=list(callbacks)).fit(module, data)
    return strategy


def trajectory(h, c, module, **options):
    """Every node's x after every step, as [steps, nodes, size]."""
    recorder = Trajectory()
    fit_quadratic(h, c, module, callbacks=[recorder], **options)
    return np.array(recorder.steps)


class SmallNetwork(L.LightningModule):
    def __init__(self, momentum=0.0, bias_lr=0.05):
        super().__init__()
        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, 3))
        self.momentum, self.bias_lr = momentum, bias_lr

    def training_step(self, batch, _):
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        layers = self.network[::2]
        groups = [{"params": [each.weight for each in layers]}, {"params": [each.bias for each in layers]}]
        groups[1]["lr"] = self.bias_lr
        return torch.optim.SGD(groups, lr=0.05, momentum=self.momentum, weight_decay=0.01)


def skewed_data(nodes, steps=3):
    inputs = torch.randn(nodes, 4 * steps, 6, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    shards = [TensorDataset(rows, torch.full([len(rows)], node % 3)) for node, rows in enumerate(inputs)]
    return NodeDataModule(shards, batch_size=4)


def weights_of(strategy):
    """[nodes, parameters]"""
    states = [strategy.node_state_dict(node) for node in range(strategy.topology.nodes)]
    return torch.stack([torch.cat([value.flatten() for value in state.values()]) for state in states])
