"""The gossip runs whose checkpoints are in `tests/data/format_2/gossip`. Changing them makes those files useless."""

from dataclasses import dataclass, field

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from plain_gossip import QUIET
from stored_gossip import OddModel, samples
from torch import nn

from litflock.datamodules import NodeDataModule
from litflock.strategies import FaultSchedule, GossipStrategy

SIZES = (16, 24, 16, 20, 12)
EPOCHS = 3


@dataclass(frozen=True)
class Run:
    optimizer: str
    strategy: dict = field(default_factory=dict)
    trainer: dict = field(default_factory=dict)
    devices: int = 1
    #: When the checkpoint is written. None is the end of the first epoch.
    step: int | None = 4


RUNS = {
    "no-rule": Run("momentum", step=None),
    "no-rule-star": Run("adamw", {"graph": "star"}, step=6),
    "no-rule-sharded": Run("adamw", {"sharded_checkpoints": True}, devices=2),
    "auto-adamw": Run("adamw", {"algorithm": "auto"}, step=6),
    "auto-clipped": Run("momentum", {"algorithm": "auto:bits=4", "graph": "chain"}, {"gradient_clip_val": 0.1}),
    "auto-sharded": Run("momentum", {"algorithm": "auto", "sharded_checkpoints": True}, devices=2),
    "auto-absent": Run("momentum", {"algorithm": "auto", "faults": FaultSchedule(nodes=[2], start=2, end=7)}),
    "no-rule-late": Run("sgd", {"faults": FaultSchedule(late=0.5, late_steps=2), "max_staleness": 2}),
    "scaffold": Run("sgd", {"algorithm": "scaffold", "local_steps": 3, "participation": 0.4}),
    "diloco": Run("adamw", {"algorithm": "diloco:bits=4", "local_steps": 3, "participation": 0.6}),
}


class WideModel(OddModel):
    """A frozen layer, BatchNorm, and a matrix that is wide enough for `auto` to brake."""

    def __init__(self, optimizer="adamw"):
        super().__init__(optimizer)
        middle = nn.Linear(9, 11, bias=False)
        self.layers = nn.Sequential(nn.Linear(5, 9), middle, nn.BatchNorm1d(11), nn.Tanh(), nn.Linear(11, 3))
        self.layers[0].requires_grad_(False)


def fit(name, *, save=False, ckpt_path=None, devices=1, without=()):
    """Train to the end. `without` lists strategy options that the script leaves out."""
    run = RUNS[name]
    options = {key: value for key, value in run.strategy.items() if key not in without}

    class SaveOnce(ModelCheckpoint):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step == run.step:
                super().on_train_batch_end(trainer, *args)

        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 0:
                super().on_train_epoch_end(trainer, module)

    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(
        strategy=GossipStrategy(nodes=len(SIZES), final_rounds=2, seed=0, **options),
        callbacks=[SaveOnce("gossip", name, every_n_train_steps=run.step and 1)] if save else [],
        max_epochs=EPOCHS,
        precision="64-true",
        accelerator="cpu",
        devices=devices,
        num_sanity_val_steps=0,
        **{**QUIET, "enable_checkpointing": save, **run.trainer},
    )
    sites = [samples(30 * node, size) for node, size in enumerate(SIZES)]
    trainer.fit(WideModel(run.optimizer), NodeDataModule(sites, samples(200, 4), batch_size=4), ckpt_path=ckpt_path)
    return trainer


def write(name):
    fit(name, save=True, devices=RUNS[name].devices)
