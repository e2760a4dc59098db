"""Small float64 problems whose pooled training is plain to write down."""

import copy
import re

import lightning.pytorch as L
import torch
from rule_fixtures import trainer_for
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from litflock.datamodules.nodes import NodeDataModule
from litflock.strategies import GossipStrategy


class Model(L.LightningModule):
    """`optimizer` is a function of the module. With `steps`, the rate falls to 0 along a cosine."""

    def __init__(self, network, optimizer, loss=F.cross_entropy, steps=None):
        super().__init__()
        self.network, self.make_optimizer, self.loss_of, self.steps = copy.deepcopy(network), optimizer, loss, steps

    def training_step(self, batch, _):
        return self.loss_of(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self)
        if self.steps is None:
            return optimizer
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class InOrder(NodeDataModule):
    def train_dataloader(self):
        return DataLoader(self.train, self.batch_size)


def mlp(batch_norm=False):
    torch.manual_seed(0)
    norm = [nn.BatchNorm1d(12)] * batch_norm
    return nn.Sequential(nn.Linear(6, 12), *norm, nn.Tanh(), nn.Linear(12, 4)).double()


def one_class_sites(nodes, samples, is_mixed=False):
    """Overlapping classes, one a site, or the same samples dealt out evenly."""
    generator = torch.Generator().manual_seed(1)
    labels = torch.arange(nodes).repeat_interleave(samples) % 4
    inputs = torch.randn(len(labels), 6, generator=generator, dtype=torch.float64) + 2 * F.one_hot(labels, 6)
    order = torch.randperm(len(labels), generator=generator) if is_mixed else torch.arange(len(labels))
    return [TensorDataset(inputs[part], labels[part]) for part in order.chunk(nodes)]


def fit(module, sites, algorithm="auto", batch=4, strategy=None, resume=None, **options):
    """`auto` gossips here, so that no test of its corrections passes by an exact sum."""
    is_left_to_choose = re.fullmatch(r"auto(?!.*(hops|rule)=).*", algorithm) if isinstance(algorithm, str) else None
    if is_left_to_choose and not {"local_steps", "averaging_rate"} & set(strategy or ()):
        algorithm += ",hops=1" if ":" in algorithm else ":hops=1"
    gossip = GossipStrategy(len(sites), algorithm=algorithm, seed=0, **{"graph": "ring", **(strategy or {})})
    trainer_for(gossip, **{"max_epochs": 1, **options}).fit(module, InOrder(sites, batch_size=batch), ckpt_path=resume)
    return gossip


def fit_pooled(module, sites, batch=4, epochs=1, clip=None, accumulate=1):
    """One plain model on the nodes' joined batches."""
    made = module.configure_optimizers()
    optimizer, schedule = (made[0][0], made[1][0]["scheduler"]) if isinstance(made, tuple) else (made, None)
    for _ in range(epochs):
        for index, parts in enumerate(zip(*(DataLoader(site, batch) for site in sites), strict=True)):
            (
                module.training_step([torch.cat(each) for each in zip(*parts, strict=True)], index) / accumulate
            ).backward()
            if (index + 1) % accumulate == 0:
                if clip:
                    clip(module.parameters())
                optimizer.step()
                optimizer.zero_grad()
                if schedule:
                    schedule.step()
    return module


def node_losses(strategy, module, sites):
    """Each node's loss on the pooled data."""
    states = [strategy.node_state_dict(node) for node in range(strategy.nodes)]
    return torch.tensor([pooled_loss(module, sites, state) for state in states])


@torch.no_grad()
def pooled_loss(module, sites, state=None):
    network = copy.deepcopy(module.network).eval()
    if state is not None:
        network.load_state_dict({name.removeprefix("network."): value for name, value in state.items()})
    inputs, targets = (torch.cat(each) for each in zip(*(site.tensors for site in sites), strict=True))
    return module.loss_of(network(inputs), targets).item()


class Point(nn.Module):
    """Answers every input with its one parameter."""

    def __init__(self, size=1, start=0.0):
        super().__init__()
        self.x = nn.Parameter(torch.full([size], start, dtype=torch.float64))

    def forward(self, inputs):
        return self.x.expand(len(inputs), -1)


def sites_at(centres, samples, noise=0.0):
    """For `Point`: each site's targets lie around its centre."""
    generator, sites = torch.Generator().manual_seed(2), []
    for centre, count in zip(centres, samples, strict=True):
        centre = torch.as_tensor(centre, dtype=torch.float64).reshape(1, -1)
        offsets = noise * torch.randn(count, centre.shape[1], generator=generator, dtype=torch.float64)
        sites.append(TensorDataset(torch.zeros(count, 1, dtype=torch.float64), centre + offsets - offsets.mean(0)))
    return sites
