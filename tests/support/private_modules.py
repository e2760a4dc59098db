"""Modules that use Opacus as its manual shows."""

from functools import partial

import pytest
import torch
from opacus import PrivacyEngine
from plain_gossip import BATCH, Classifier, Shards, images, mlp
from torch.utils.data import DataLoader

quiet_opacus = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook", "ignore:Opacus was set up")
ADAPTIVE = {
    "clipping": "adaptive",
    "target_unclipped_quantile": 0.5,
    "clipbound_learning_rate": 0.5,
    "max_clipbound": 100.0,
    "min_clipbound": 0.001,
    "unclipped_num_std": 1e-12,
    "max_grad_norm": 3.0,
}
plain_sgd = partial(torch.optim.SGD, lr=0.1)


def sites(sizes, seed=0, **options):
    return DataLoader(Shards([images(size, seed + node) for node, size in enumerate(sizes)]), BATCH, **options)


def histories(trainer):
    return trainer.strategy.map_nodes(lambda module: module.engine.accountant.history)


class Private(Classifier):
    def __init__(self, network=mlp, optimizer=plain_sgd, seed=None, loader=None, accountant="rdp", **options):
        super().__init__(network, optimizer)
        self.engine, self.seed, self.loader, self.made = PrivacyEngine(accountant=accountant), seed, loader, None
        self.options = {"noise_multiplier": 0.0, "max_grad_norm": 0.3, "poisson_sampling": False, **options}

    def configure_optimizers(self):
        self.trainer.fit_loop.setup_data()
        self.made = (
            self.made
            or self.engine.make_private(
                module=self.model,
                optimizer=self.make_optimizer(self.model.parameters()),
                criterion=torch.nn.CrossEntropyLoss(),
                data_loader=self.loader or self.trainer.train_dataloader,
                noise_generator=None if self.seed is None else torch.Generator().manual_seed(self.seed),
                **self.options,
            )[1:-1]
        )
        return self.made[0]


class ByHand(Private):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class Ghost(ByHand):
    def __init__(self):
        super().__init__(grad_sample_mode="ghost")

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.made[1](self(batch[0]), batch[1]).backward()
        self.optimizers().step()
