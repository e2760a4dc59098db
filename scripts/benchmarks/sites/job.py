"""A small run that goes on until a site finds the file `stop`, and notes each of its steps."""

import time
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from litflock.scripts.benchmarks.timing import bare_trainer
from litflock.strategies import GossipStrategy
from litflock.strategies.gossip.net.living import member

WIDTH, CLASSES, BATCH = 16, 4, 8


class Step(NamedTuple):
    number: int
    time: float
    checksum: int
    #: How many sites have taken part in it.
    present: int


class Small(LightningModule):
    """Its gradient has 300 kB, so that a sum goes in several pieces."""

    def __init__(self, hidden: int = 256) -> None:
        super().__init__()
        layers = nn.Linear(WIDTH, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
        self.network = nn.Sequential(*layers, nn.Linear(hidden, CLASSES))

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor], _: int) -> None:
        self.log("acc", (self.network(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), 0.002)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def records(name: str, count: int) -> TensorDataset:
    centres = torch.randn(CLASSES, WIDTH, generator=torch.Generator().manual_seed(0))
    draws = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    labels = torch.randint(CLASSES, [count], generator=draws)
    return TensorDataset(centres[labels] + torch.randn(count, WIDTH, generator=draws), labels)


def checksum_of(module: nn.Module) -> int:
    return zlib.crc32(b"".join(each.detach().numpy().tobytes() for each in module.state_dict().values()))


def train(name: str, pace: float, silence: float, options: dict[str, Any]) -> dict[str, Any]:
    """`pace` is the least that a step takes. `options` are the strategy's, and `workers` the loader's."""
    member.LONGEST_SILENCE_SECONDS = silence
    options = {"timeout": 240, **options}
    count, workers = 10 * BATCH + zlib.crc32(name.encode()) % (4 * BATCH), options.pop("workers", 0)
    forks = {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    data = DataLoader(records(name, count), BATCH, shuffle=True, **forks)
    strategy = GossipStrategy(roster="roster", key="site.key", **options)
    callbacks = [_Witness(pace), ModelCheckpoint("saved", save_last=True, enable_version_counter=False)]
    settings = {"limit_val_batches": None, "enable_checkpointing": True, "accelerator": "cpu", "max_epochs": -1}
    trainer, module = bare_trainer(strategy=strategy, callbacks=callbacks, **settings), Small()
    trainer.fit(module, data, DataLoader(records(f"{name}'s held out", 16), 16), ckpt_path="last")
    scores = {key: float(value) for key, value in trainer.callback_metrics.items()}
    return {"steps": trainer.global_step, "checksum": checksum_of(module), "scores": scores}


def steps_of(folder: Path) -> list[Step]:
    """Over all of the site's lives."""
    file = folder / "steps.txt"
    rows = [line.split() for line in file.read_text().split("\n")[:-1]] if file.exists() else []
    return [Step(int(number), float(moment), int(checksum), int(present)) for number, moment, checksum, present in rows]


class _Witness(Callback):
    def __init__(self, pace: float) -> None:
        self._pace = pace

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        present = str(trainer.progress_bar_metrics["sites"]).partition("/")[0]
        with Path("steps.txt").open("a") as stream:
            print(trainer.global_step, time.monotonic(), checksum_of(pl_module), present, file=stream)
        trainer.should_stop |= Path("stop").exists()
        time.sleep(self._pace)
