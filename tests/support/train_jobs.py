"""Tiny runs of `litflock train`, and a user's own classes for it to import."""

import json
import os
import shlex
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from litflock.datamodules import NodeDataModule
from litflock.scripts.cli import main
from litflock.scripts.train import parse
from litflock.strategies.gossip.algorithms import DSGD

#: 96 images of 8 pixels in 3 classes: 3 steps an epoch on 4 nodes.
TINY = "--dataset synthetic:train_size=96,val_size=30,image_size=8,num_classes=3 --arch train_jobs.Net --batch_size 8"
GOSSIP = f"{TINY} --nodes 4 --alpha 0.5 --final_rounds 2"


def train(flags, out="run"):
    main(["train", *shlex.split(flags), "--out", str(out)])
    return json.loads((Path(out) / "results.json").read_text())


def settings_of(argv):
    """What the flags come to, by their names."""
    return SimpleNamespace(**parse(argv).settings())


def refusal(capsys, line):
    """The message of a command that must end as a user's mistake does."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main(shlex.split(line))
    message = capsys.readouterr().err
    assert stop.value.code == 2
    assert len(message.splitlines()) <= 2 and "Traceback" not in message, message
    return message


def weights(out):
    state = torch.load(Path(out) / "last.ckpt", weights_only=True)["state_dict"]
    return torch.cat([tensor.flatten().double() for tensor in state.values()])


class Net(nn.Sequential):
    def __init__(self, num_classes, in_channels, image_size, dropout=0.0):
        hidden = nn.Linear(in_channels * image_size**2, 8)
        super().__init__(nn.Flatten(), hidden, nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, num_classes))


class Regressor(L.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.lr, self.line = lr, nn.Linear(2, 1)

    def training_step(self, batch, _):
        return (self.line(batch[0]).squeeze(1) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Sites(NodeDataModule):
    def __init__(self):
        inputs = torch.randn(3, 16, 2, generator=torch.Generator().manual_seed(0))
        super().__init__([TensorDataset(site, site.sum(dim=1)) for site in inputs], batch_size=4)


class NamedSites(NodeDataModule):
    """Both sites train on class 0, but only the first is scored on it."""

    def __init__(self):
        def site(label):
            return TensorDataset(torch.ones(8, 1, 2, 2), torch.full((8,), label))

        super().__init__({"north": site(0), "south": site(0)}, {"north": site(0), "south": site(1)}, batch_size=4)
        self.channels, self.image_size, self.num_classes = 1, 2, 2


class Pictures(L.LightningDataModule):
    """It says nothing of its shape."""

    def train_dataloader(self):
        images = torch.randn(40, 2, 5, 5, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(images, torch.arange(40) % 4), 10, shuffle=True)

    val_dataloader = train_dataloader


class OwnRule(DSGD):
    pass


class Fault(L.Callback):
    """Strikes once, on one rank, before a step. It leaves the ids of all ranks' processes in files."""

    def __init__(self, step: int, how: str = "raise", rank: int = 0):
        self.step, self.how, self.rank = step, how, rank

    def on_train_start(self, trainer, _):
        Path(f"rank{trainer.global_rank}.pid").write_text(str(os.getpid()))
        trainer.strategy.barrier()

    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_step, trainer.global_rank) != (self.step, self.rank) or Path("struck").exists():
            return
        Path("struck").touch()
        if self.how == "raise":
            raise RuntimeError("the planned fault")
        target, name = self.how.split()
        os.kill(int(os.environ["JOB_PID"]) if target == "job" else os.getpid(), getattr(signal, name))


class UntilTold(L.Callback):
    """Each rank shows that it trains, and takes slow steps until the file `hurry` is there."""

    def on_train_batch_start(self, trainer, *_):
        Path(f"rank{os.environ['NODE_RANK']}.steps").touch()
        time.sleep(0 if Path("hurry").exists() else 0.5)


def fault(step, how="raise", rank=0):
    spec = [{"class_path": "train_jobs.Fault", "init_args": {"step": step, "how": how, "rank": rank}}]
    return f"--trainer.callbacks '{json.dumps(spec)}'"
