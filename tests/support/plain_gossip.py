"""Small modules as strangers write them, and gossip done the plain way, with N separate models and a dense matrix."""

import copy
from collections import defaultdict

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

from litflock.strategies import GossipStrategy
from litflock.strategies.gossip.site.streams import node_seed

NODES, BATCH, SEED = 5, 4, 7
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Shards(ConcatDataset):
    def __init__(self, datasets):
        super().__init__(datasets)
        self.node_datasets = datasets


def images(count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 1, 6, 6, generator=generator, dtype=torch.float64)
    return TensorDataset(x, torch.randint(3, [count], generator=generator))


def tokens(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(
        torch.randint(7, [count, 5], generator=generator), torch.randint(3, [count], generator=generator)
    )


def train_loader(make=images, nodes=NODES, **options):
    return DataLoader(Shards([make(3 * BATCH, node) for node in range(nodes)]), BATCH, **options)


def val_loader(make=images, seed=99):
    return DataLoader(make(10, seed), 6)


def cnn():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.3), nn.Linear(64, 3)
    return nn.Sequential(*layers)


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.Tanh(), nn.Linear(8, 3))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 8), nn.Linear(8, 3)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)

    def forward(self, x):
        return self.head(self.layer(self.embed(x)).mean(1))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


class Classifier(L.LightningModule):
    def __init__(self, network=cnn, optimizer=sgd, seed=0):
        super().__init__()
        if seed is not None:
            torch.manual_seed(seed)
        self.model, self.make_optimizer = network().double(), optimizer

    def forward(self, x):
        return self.model(x)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def trainer_for(devices=1, strategy=None, **options):
    """The rule and graph are `PlainGossip`'s unless others are named. An option that is None keeps its default."""
    given = {"nodes": NODES, "seed": SEED, "algorithm": "dsgd", "graph": "ring", **(strategy or {})}
    strategy = GossipStrategy(**{name: value for name, value in given.items() if value is not None})
    return L.Trainer(strategy=strategy, devices=devices, **{**QUIET, "accelerator": "cpu", "max_epochs": 2, **options})


def gossip(module, train=None, val=None, ckpt_path=None, **options):
    trainer = trainer_for(**options)
    trainer.fit(module, train_loader() if train is None else train, val, ckpt_path=ckpt_path)
    return trainer


def default_gossip(*args, strategy=None, **options):
    """For tests that hold under any rule."""
    return gossip(*args, strategy={"algorithm": None, "graph": None, **(strategy or {})}, **options)


def node_states(trainer):
    return [trainer.strategy.node_state_dict(node) for node in range(trainer.strategy.nodes)]


def ring(nodes):
    eye = torch.eye(nodes, dtype=torch.float64)
    return (eye + eye.roll(1, 0) + eye.roll(-1, 0)) / 3


class PlainGossip:
    """`x ← W(x + u)` on a ring, with one copy of the module and of its optimizer per node, and no Trainer."""

    def __init__(self, module, train=None, nodes=NODES, accumulate=1, clip=None):
        train = train_loader() if train is None else train
        self.batches = [list(DataLoader(shard, BATCH)) for shard in train.dataset.node_datasets]
        self.models = [copy.deepcopy(module) for _ in range(nodes)]
        self.logged = [defaultdict(list) for _ in range(nodes)]
        self.optimizers, self.schedulers = [], []
        for model, logged in zip(self.models, self.logged, strict=True):
            model.log = lambda name, value, logged=logged, **_: logged[name].append(float(value.detach()))
            made = model.configure_optimizers()
            self.optimizers.append(made["optimizer"] if isinstance(made, dict) else made)
            self.schedulers.append(made["lr_scheduler"]["scheduler"] if isinstance(made, dict) else None)
        self.accumulate, self.clip, self.seen = accumulate, clip, 0

    def run(self, epochs=2):
        for _ in range(epochs):
            for index in range(len(self.batches[0])):
                steps = (index + 1) % self.accumulate == 0 or index + 1 == len(self.batches[0])
                for node in range(len(self.models)):
                    seed = node_seed(SEED, node, "training_step", self.seen)
                    torch.manual_seed(seed)
                    np.random.seed(seed)
                    self.step(node, index, steps)
                self.seen += 1
                if steps:
                    self.mix()
                for model in self.models:
                    model.on_train_batch_end(None, None, index)
        return self

    def step(self, node, index, steps):
        model, optimizer = self.models[node], self.optimizers[node]
        loss = model.training_step(copy.deepcopy(self.batches[node][index]), index)
        if loss is not None:
            (loss / self.accumulate).backward()
        if steps:
            if self.clip:
                nn.utils.clip_grad_norm_(model.parameters(), self.clip)
            optimizer.step()
            optimizer.zero_grad()
            if self.schedulers[node]:
                self.schedulers[node].step()

    @torch.no_grad()
    def mix(self):
        for copies in zip(*(model.parameters() for model in self.models), strict=True):
            if copies[0].requires_grad:
                mixed = torch.tensordot(ring(len(copies)).to(copies[0]), torch.stack(copies), 1)
                for parameter, row in zip(copies, mixed, strict=True):
                    parameter.copy_(row)

    @property
    def states(self):
        return [model.state_dict() for model in self.models]

    @property
    def average(self):
        return average_of(self.states)


def average_of(states):
    return {
        name: torch.stack([state[name] for state in states]).mean(0) if value.is_floating_point() else value
        for name, value in states[0].items()
    }


def loss_of(state, loader=None, network=cnn):
    module = Classifier(network).eval()
    module.load_state_dict(state)
    x, y = (loader or val_loader()).dataset.tensors
    return F.cross_entropy(module(x), y).item()


def assert_close(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
