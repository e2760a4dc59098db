"""Gossip on a model that is not about images: three sites train one character model on their own texts.

It is also a script for several processes or hosts:

torchrun --standalone --nproc-per-node 2 -m litflock.scripts.examples.text_sites
"""

import os

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from litflock.datamodules import NodeDataModule
from litflock.strategies import GossipStrategy

TEXTS = ["the geese fly south in a wedge. ", "starlings turn as one cloud. ", "a heron waits alone by the weir. "]


class NextCharacter(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.recur, self.head = nn.Embedding(128, 16), nn.GRU(16, 32, batch_first=True), nn.Linear(32, 128)

    def loss(self, windows: Tensor) -> Tensor:
        states, _ = self.recur(self.embed(windows[:, :-1]))
        return nn.functional.cross_entropy(self.head(states).transpose(1, 2), windows[:, 1:])

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.loss(batch[0])

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("val_loss", self.loss(batch[0]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.02)


def windows(text: str) -> Tensor:
    return torch.tensor(list((3 * text).encode())).unfold(0, 13, 1)


def main() -> None:
    L.seed_everything(0)
    sites = [TensorDataset(windows(text)) for text in TEXTS]
    data = NodeDataModule(train=sites, val=TensorDataset(torch.cat([windows(text) for text in TEXTS])), batch_size=16)
    strategy = GossipStrategy(nodes=len(sites), graph="ring")
    per_host = int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    hosts = int(os.getenv("WORLD_SIZE", "1")) // per_host
    trainer = L.Trainer(
        strategy=strategy, devices=per_host, num_nodes=hosts, max_epochs=8, logger=False, enable_progress_bar=False
    )
    trainer.fit(NextCharacter(), data)
    trainer.print(
        f"Each site's model, on all sites' text, has loss {max(strategy.node_metrics['val_loss']):.2f} or less."
    )


if __name__ == "__main__":
    main()
