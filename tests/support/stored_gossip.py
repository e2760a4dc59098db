"""The gossip runs whose checkpoints are in `tests/data/format_1/gossip`. Changing them makes those files useless."""

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import TensorDataset

from litflock.datamodules import NodeDataModule
from litflock.strategies import GossipStrategy
from litflock.strategies.gossip.algorithms import DPA, DPA1G, DSGD, GUT, Choco

NODES = 3
PLAIN_RULES = ("qg-dsgdm", "gradient-tracking", "momentum-tracking", "d2", "relay", "push-sum", "all-reduce")


def run_of(name):
    """The module's optimizer, and the arguments of the strategy and of the Trainer."""
    runs = {
        "adamw": ("adamw", {"algorithm": "dsgd", "mix_buffers": True}, {}),
        "choco": ("adamw", {"algorithm": Choco(bits=4)}, {}),
        "accumulating": ("adamw", {"algorithm": "dsgd"}, {"accumulate_grad_batches": 2, "val_check_interval": 3}),
        "overlap": ("momentum", {"algorithm": DSGD(overlap=True), "graph": "chain"}, {}),
        "qg-gutm": ("momentum", {"algorithm": GUT(scaling=0.05)}, {}),
        "dpa": ("sgd", {"algorithm": DPA(steps=12)}, {}),
        "dpa-1g": ("sgd", {"algorithm": DPA1G(steps=12)}, {}),
    }
    return runs.get(name, ("sgd", {"algorithm": name, "graph": "ring" if name == "d2" else "chain"}, {}))


RUNS = ("adamw", "choco", "accumulating", "overlap", "qg-gutm", "dpa", "dpa-1g", *PLAIN_RULES)


class OddModel(L.LightningModule):
    """A frozen layer, BatchNorm, and no tensor of an even size."""

    def __init__(self, optimizer="adamw"):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))
        self.layers[0].requires_grad_(False)

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.cross_entropy(self.layers(batch[0]), batch[1]))

    def configure_optimizers(self):
        if self.hparams.optimizer != "adamw":
            return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9 * (self.hparams.optimizer == "momentum"))
        groups = [{"params": self.layers[:3].parameters()}, {"params": self.layers[3:].parameters(), "lr": 0.02}]
        optimizer = torch.optim.AdamW(groups, 0.01, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def samples(start, count):
    inputs = torch.arange(start * 5, (start + count) * 5, dtype=torch.float64).square().sin().view(count, 5)
    return TensorDataset(inputs, inputs[:, :3].argmax(dim=1))


def fit(name, epochs, *, save_as=None, ckpt_path=None, devices=1, **saver):
    """Four batches an epoch. With `save_as`, the checkpoint follows each epoch's last validation."""
    optimizer, strategy, options = run_of(name)
    saving = ModelCheckpoint("gossip", save_as, save_on_train_epoch_end="val_check_interval" not in options, **saver)
    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(
        strategy=GossipStrategy(nodes=NODES, final_rounds=2, seed=0, **strategy),
        callbacks=[saving] if save_as else [],
        enable_checkpointing=bool(save_as),
        max_epochs=epochs,
        precision="64-true",
        accelerator="cpu",
        devices=devices,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **options,
    )
    data = NodeDataModule([samples(20 * node, 16) for node in range(NODES)], samples(100, 4), batch_size=4)
    trainer.fit(OddModel(optimizer), data, ckpt_path=ckpt_path)
    return trainer


def outcome(trainer):
    """Each node's weights and buffers and then the average's, one row each, with the bytes that were sent."""
    states = [
        *map(trainer.strategy.node_state_dict, range(trainer.strategy.nodes)),
        trainer.lightning_module.state_dict(),
    ]
    rows = [torch.cat([tensor.flatten().double() for tensor in state.values()]) for state in states]
    return {"weights": torch.stack(rows), "bytes_sent": list(trainer.strategy.bytes_sent)}
