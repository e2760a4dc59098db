"""A module that is put together from named habits, each of which some real module has."""

import lightning as L
import torch
from joined_batches import Polyak
from lightning.pytorch.callbacks import BackboneFinetuning, LambdaCallback, ModelPruning, StochasticWeightAveraging
from torch import nn
from torch.nn import functional as F

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.01),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01, eps=1e-4),
    "lbfgs": lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=3, line_search_fn="strong_wolfe"),
    "polyak": Polyak,
}


def centre(trainer, module, batch, batch_idx):
    batch[0] -= batch[0].mean((1, 2, 3), keepdim=True)


def shrink(trainer, module, *_):
    module.head.weight.data.mul_(0.99)


def halve_gradient(trainer, module, optimizer):
    module.head.weight.grad.mul_(0.5)


def reset_statistics(trainer, module):
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm1d):
            layer.reset_running_stats()


class Ema(L.Callback):
    """It keeps its own references to the weights, and puts their average in at the end."""

    def on_train_start(self, trainer, pl_module):
        self.weights = [pl_module.head.weight, pl_module.head.bias]
        self.means = [each.detach().clone() for each in self.weights]

    def on_train_batch_end(self, *_):
        for mean, weight in zip(self.means, self.weights, strict=True):
            mean.lerp_(weight.detach(), 0.3)

    def on_train_end(self, *_):
        for mean, weight in zip(self.means, self.weights, strict=True):
            weight.data.copy_(mean)


CALLBACKS = {
    "edits the batch": lambda: LambdaCallback(on_train_batch_start=centre),
    "edits the weights": lambda: LambdaCallback(on_train_batch_end=shrink),
    "edits the gradient": lambda: LambdaCallback(on_before_optimizer_step=halve_gradient),
    "resets statistics": lambda: LambdaCallback(on_train_epoch_start=reset_statistics),
    "ema": Ema,
    "finetuning": lambda: BackboneFinetuning(1),
    "swa": lambda: StochasticWeightAveraging(0.02, 2, annealing_epochs=1),
    "pruning": lambda: ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False),
}
HABITS = (
    *("batch norm", "schedule", "freezes", "unfreezes", "adds a group", "threshold", "gradient norm"),
    *CALLBACKS,
)


class Drawn(L.LightningModule):
    def __init__(self, *habits, optimizer="sgd"):
        super().__init__()
        torch.manual_seed(0)
        self.habits, self.optimizer_name = habits, optimizer
        norm = [nn.BatchNorm1d(8)] * ("batch norm" in habits)
        self.backbone = nn.Sequential(nn.Flatten(), nn.Linear(36, 8, bias=not norm), *norm, nn.Tanh())
        self.head = nn.Linear(8, 3)
        self.register_buffer("threshold", torch.ones(()))
        self.double()
        self.backbone.requires_grad_(not {"unfreezes", "adds a group"} & set(habits))
        self.damping = 1.0

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch, batch_idx):
        self.log("samples", float(len(batch[0])), reduce_fx="sum", on_step=False, on_epoch=True)
        self.log("brightest", batch[0].max(), reduce_fx="max", on_step=False, on_epoch=True)
        return self.damping * F.cross_entropy(self(batch[0]) / self.threshold, batch[1])

    def on_train_batch_end(self, *_):
        if "gradient norm" in self.habits and not self.trainer.fit_loop._should_accumulate():
            self.damping = 1 / (1 + self.head.weight.grad.norm().item())

    def on_validation_epoch_start(self):
        self.scores = []

    def validation_step(self, batch, batch_idx):
        self.scores.append(self(batch[0]).abs().max())

    def on_validation_epoch_end(self):
        if "threshold" in self.habits:
            self.threshold.fill_(1 + max(self.scores))

    def on_train_epoch_start(self):
        if self.current_epoch == 1 and {"unfreezes", "adds a group"} & set(self.habits):
            self.backbone.requires_grad_(True)
            if "adds a group" in self.habits:
                self.optimizers().add_param_group({"params": self.backbone.parameters(), "lr": 0.003})
        if self.current_epoch == 2 and "freezes" in self.habits:
            self.backbone.requires_grad_(False)

    def configure_callbacks(self):
        return [make() for habit, make in CALLBACKS.items() if habit in self.habits]

    def configure_optimizers(self):
        starts_with_head = {"adds a group", "finetuning"} & set(self.habits)
        optimizer = OPTIMIZERS[self.optimizer_name]((self.head if starts_with_head else self).parameters())
        if "schedule" not in self.habits:
            return optimizer
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]
