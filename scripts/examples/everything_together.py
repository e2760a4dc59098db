"""Gossip on skewed data under `Trainer.fit`, with energy, power limits, latency and wandb.

It runs anywhere: the data is generated, wandb is offline, and without a GPU the energy callbacks only warn.
"""

import lightning as L
from lightning.pytorch.loggers import WandbLogger

from litflock.callbacks import EnergyMonitor, LatencyProfiler, PowerLimitOptimizer
from litflock.datamodules import DirichletDataModule, SyntheticDataModule
from litflock.lit_models import LitLeNet
from litflock.strategies import GUT, GossipStrategy


def main() -> None:
    L.seed_everything(0)
    # For real data, put FashionMNISTDataModule(batch_size=32) here.
    data = DirichletDataModule(SyntheticDataModule(batch_size=16, val_size=128), nodes=8, alpha=0.1, seed=0)
    strategy = GossipStrategy(nodes=8, graph="ring", algorithm=GUT(scaling=0.01))
    logger = WandbLogger(project="litflock", offline=True)
    trainer = L.Trainer(
        strategy=strategy,
        devices=1,
        max_epochs=3,
        log_every_n_steps=4,
        logger=logger,
        callbacks=[EnergyMonitor(), PowerLimitOptimizer(max_slowdown=1.1), LatencyProfiler()],
    )
    trainer.fit(LitLeNet(lr=0.03, momentum=0.9), data)
    logger.experiment.finish()

    print("Accuracy per node:", [round(value, 2) for value in strategy.node_metrics["val/acc"]])
    print(f"Accuracy of the average model: {trainer.callback_metrics['val/acc_consensus']:.2f}")


if __name__ == "__main__":
    main()
