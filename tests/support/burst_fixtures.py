"""A stranger's module and small helpers for the tests of burst training and harvesting."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


class SmallNet(nn.Module):
    """BatchNorm in two and in one dimension, in-place ReLU, a residual block, and a view that refuses empty batches."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4, momentum=None), nn.ReLU(inplace=True))
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4, affine=False))
        self.head = nn.Sequential(nn.Linear(64, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 3))
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        x = self.stem(x)
        x = torch.relu_(x + self.block(x))
        return self.head(x.view(x.size(0), -1))


class Learner(L.LightningModule):
    def __init__(self, network=None, optimizer="sgd"):
        super().__init__()
        self.network = SmallNet() if network is None else network
        self.optimizer_name = optimizer

    def loss(self, outputs, targets):
        return F.cross_entropy(outputs, targets)

    def training_step(self, batch, batch_idx):
        loss = self.loss(self.network(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(self.network(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        if self.optimizer_name == "adamw":
            return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-3)
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


def batches(shares, rank=None, shape=(2, 6, 6), dtype=torch.float64):
    """One batch per entry of `shares`, which lists each rank's samples: a rank's part of it, or the whole."""
    generator, made = torch.Generator().manual_seed(1), []
    for counts in shares:
        inputs = torch.randn(sum(counts), *shape, generator=generator, dtype=dtype)
        targets = torch.randint(3, (sum(counts),), generator=generator)
        made.append((inputs, targets) if rank is None else (inputs.split(counts)[rank], targets.split(counts)[rank]))
    return torch.utils.data.DataLoader(made, batch_size=None)


def trainer(**settings):
    return L.Trainer(**{**QUIET, "use_distributed_sampler": False, "max_epochs": 1, **settings})


def distance(one, other):
    assert one.keys() == other.keys()
    return max((one[key].double() - other[key].double()).abs().max().item() for key in one)
