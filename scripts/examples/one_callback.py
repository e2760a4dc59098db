"""Each callback alone, in a project that uses nothing else of litflock.

python -m litflock.scripts.examples.one_callback latency
"""

import sys
from collections.abc import Callable

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from litflock.callbacks import EnergyMonitor, IdleHarvester, LatencyProfiler, PowerLimitOptimizer, ProfilerWindow


class Regression(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def harvester() -> IdleHarvester:
    points = torch.randn(256, 4)
    labelled = TensorDataset(points, (points[:, 0] > 0).long())
    return IdleHarvester(nn.Linear(4, 2), labelled, warmup_steps=5, measure_steps=10)


CALLBACKS: dict[str, Callable[[], L.Callback]] = {
    "energy": EnergyMonitor,
    "power": lambda: PowerLimitOptimizer(max_slowdown=1.1),
    "latency": LatencyProfiler,
    "window": lambda: ProfilerWindow(start=20, steps=3, dirpath="traces"),
    "harvest": harvester,
}


def main(name: str) -> None:
    if name not in CALLBACKS:
        raise SystemExit(f"Choose from: {', '.join(CALLBACKS)}.")
    inputs = torch.randn(1024, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8)
    # A rank has idle time to lend only where it waits for another.
    devices = 2 if name == "harvest" else 1
    trainer = L.Trainer(callbacks=[CALLBACKS[name]()], devices=devices, max_epochs=1)
    trainer.fit(Regression(), loader)
    trainer.print(f"Trained {trainer.global_step} steps. Logged: {sorted(trainer.callback_metrics)}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "latency")
