# clinic.py
import sys

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from litflock.strategies import GossipStrategy

DIAGNOSES = {"bergen": [0, 1], "oslo": [2, 3, 4], "tromso": [5]}


def records(clinic: str, each: int) -> TensorDataset:
    """Made-up records with six diagnoses, of which a clinic sees only some. Put your own data set here."""
    typical = torch.randn(6, 16, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor(DIAGNOSES[clinic]).repeat(each)
    noise = torch.randn(len(labels), 16, generator=torch.Generator().manual_seed(len(labels)))
    return TensorDataset(typical[labels] + 1.5 * noise, labels)


class Diagnoser(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 6))

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        self.log("accuracy", (self.layers(batch[0]).argmax(dim=1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


if __name__ == "__main__":
    clinic = sys.argv[1]
    L.seed_everything(0)
    strategy = GossipStrategy(roster="roster", key=f"{clinic}.key", min_nodes=3)
    trainer = L.Trainer(strategy=strategy, devices=1, max_epochs=5, default_root_dir=clinic)
    trainer.fit(Diagnoser(), DataLoader(records(clinic, 256), 16, shuffle=True), DataLoader(records(clinic, 50), 50))
    scores = trainer.callback_metrics
    print(f"{clinic}: {scores['accuracy']:.1%} over all clinics, and {scores['accuracy_local']:.1%} here")
