"""Modules trained on sites with a shared gradient, and by plain Lightning on the sites' joined batches."""

import lightning as L
import torch
from plain_gossip import QUIET, Classifier, Shards, default_gossip, node_states
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

SITES, BATCH = 4, 3


def skewed_sites(sizes=(3 * BATCH,) * SITES):
    """Each has one class, and its own brightness and contrast."""
    generator = torch.Generator().manual_seed(0)
    return [
        TensorDataset(
            site + (1 + site) * torch.randn(size, 1, 6, 6, generator=generator, dtype=torch.float64),
            torch.full([size], site % 3),
        )
        for site, size in enumerate(sizes)
    ]


def joined_loader(sites, batch=BATCH):
    starts = range(0, len(sites[0]), batch)
    batches = [
        [torch.cat(parts) for parts in zip(*(site[at : at + batch] for site in sites), strict=True)] for at in starts
    ]
    return DataLoader(batches, batch_size=None)


def fit_plain(module, sites=None, batch=BATCH, **options):
    trainer = L.Trainer(**{**QUIET, "accelerator": "cpu", "max_epochs": 2, **options})
    trainer.fit(module, joined_loader(sites or skewed_sites(), batch))
    return trainer


def fit_shared(module, sites=None, batch=BATCH, strategy=None, **options):
    sites = sites or skewed_sites()
    strategy = {"nodes": len(sites), **(strategy or {})}
    return default_gossip(module, DataLoader(Shards(sites), batch), strategy=strategy, **options)


def assert_is_pooled(make, strategy=None, devices=1, batch=BATCH, **options):
    """Every node's weights and buffers, and the step count. Returns the strategy."""
    plain = fit_plain(make(), batch=batch, **options)
    ours = fit_shared(make(), batch=batch, strategy=strategy, devices=devices, **options)
    for state in (*node_states(ours), ours.lightning_module.state_dict()):
        torch.testing.assert_close(state, plain.lightning_module.state_dict(), rtol=0, atol=1e-9)
    assert ours.global_step == plain.global_step
    return ours.strategy


class ResNet(nn.Module):
    """Two branches with a BatchNorm each, and sums and activations in place."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.branch = nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1, bias=False), nn.BatchNorm2d(6, momentum=None))
        self.shortcut = nn.Sequential(nn.Conv2d(4, 6, 1, 2, bias=False), nn.BatchNorm2d(6))
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        x = self.stem(x)
        y = self.branch(x)
        y += self.shortcut(x)
        return self.head(F.relu(y, inplace=True).mean((2, 3)))


def normed(*layers):
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 8, bias=False), *layers, nn.Tanh(), nn.Linear(8, 3))


class GAN(Classifier):
    """As in Lightning's tutorial, with a gradient penalty. The noise follows from the batch."""

    def __init__(self, norm=nn.BatchNorm1d):
        super().__init__(lambda: normed(norm(8)))
        self.generator = nn.Sequential(nn.Linear(6, 8, bias=False), norm(8), nn.Tanh(), nn.Linear(8, 36)).double()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        real, noise = batch[0].flatten(1), batch[0][:, 0, 0].sin()
        self.toggle_optimizer(for_critic)
        with torch.no_grad():
            fake = self.generator(noise)
        mixed = (real + fake).div(2).requires_grad_()
        (slope,) = torch.autograd.grad(self.model(mixed).sum(), mixed, create_graph=True)
        self.manual_backward((self.model(fake) - self.model(real)).mean() + slope.square().sum(1).mean())
        self.clip_gradients(for_critic, 0.5, "norm")
        for_critic.step()
        for_critic.zero_grad()
        self.untoggle_optimizer(for_critic)

        self.toggle_optimizer(for_generator)
        self.manual_backward(-self.model(self.generator(noise)).mean())
        for_generator.step()
        for_generator.zero_grad()
        self.untoggle_optimizer(for_generator)

    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters(), 0.01, eps=1e-4) for each in (self.generator, self.model)]


class ClippedAfterBackward(Classifier):
    def on_after_backward(self):
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)


class ClippedBeforeStep(Classifier):
    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_value_(self.parameters(), 0.01)


class Polyak(torch.optim.Optimizer):
    """It needs the loss, and its step is far from linear in the gradient."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        loss, parameters = closure().item(), self.param_groups[0]["params"]
        rate = 0.1 * loss / sum(each.grad.square().sum() for each in parameters)
        for each in parameters:
            each.data -= rate * each.grad
