"""A small job whose hosts are processes that can be killed, stopped, cut off and started again."""

import ctypes
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from litflock.datamodules import NodeDataModule
from litflock.scripts.benchmarks.hosts import INTERFACE, Host, free_port
from litflock.scripts.benchmarks.timing import bare_trainer, keep_to_one_thread
from litflock.strategies import GossipStrategy
from litflock.strategies.gossip.net.living.hosts import serve_store

HOSTS, CLASSES, WIDTH, STEPS_PER_EPOCH = 4, 4, 16, 20
PHASES = ("step", "validation", "save", "join", "final rounds")
_CONTEXT = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Mishap:
    """What a host does to itself, `delay` seconds after it first enters `phase` from `step` on."""

    action: str
    phase: str = "step"
    step: int = 0
    delay: float = 0.0


@dataclass
class Job:
    """Each host holds one class of four, so a model that knows them all has had every host's help."""

    folder: Path
    strategy: dict[str, Any] = field(default_factory=dict)
    epochs: int = 10
    #: The least that a step takes, so that a short job lasts long enough for a host to come back.
    pace: float = 0.02
    #: In network namespaces, with a fifth for a separate store. By default on loopback.
    network: Sequence[Host] = ()
    has_own_store: bool = False

    def __post_init__(self) -> None:
        self._port = free_port()
        self._address = self.network[HOSTS if self.has_own_store else 0].address if self.network else "127.0.0.1"
        self.processes: dict[int, Any] = {}
        if self.has_own_store:
            self._launch(HOSTS, lambda: serve_store(self._address, self._port))

    def start(self, rank: int, mishap: Mishap | None = None, **changes: Any) -> None:
        """`changes` go to `train`, for a host that differs from the others."""
        store = {"store": f"{self._address}:{self._port}"} if self.has_own_store else {}
        options = {"epochs": self.epochs, "pace": self.pace, "strategy": {**self.strategy, **store}, **changes}

        def host() -> None:
            os.environ.update(MASTER_ADDR=self._address, MASTER_PORT=str(self._port))
            os.environ.update(WORLD_SIZE=str(HOSTS), NODE_RANK=str(rank))
            train(self.folder, mishap, **options)

        self._launch(rank, host)

    def steps_of(self, rank: int) -> list[tuple[int, float]]:
        """Each step that this rank has finished, over all its lives, with the time."""
        file = self.folder / f"steps{rank}"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [(int(step), float(moment)) for step, moment in map(str.split, lines)]

    def result_of(self, rank: int) -> dict[str, Any] | None:
        file = self.folder / f"result{rank}.json"
        return json.loads(file.read_text()) if file.exists() else None

    def log_of(self, rank: int) -> str:
        return (self.folder / f"log{rank}").read_text()

    def close(self) -> None:
        for process in self.processes.values():
            process.kill()
            process.join()

    def _launch(self, rank: int, work: Callable[[], None]) -> None:
        def run() -> None:
            log = os.open(self.folder / f"log{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(log, 1), os.dup2(log, 2)
            sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
            os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE if self.network else "lo"
            if self.network:
                namespace = os.open(f"/run/netns/{self.network[rank].namespace}", os.O_RDONLY)
                if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
                    raise OSError(ctypes.get_errno(), "Cannot enter the host's network namespace")
            keep_to_one_thread()
            work()

        self.processes[rank] = _CONTEXT.Process(target=run)
        self.processes[rank].start()


class Blobs(LightningModule):
    def __init__(self, hidden: int = 32) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(WIDTH, hidden), nn.ReLU(), nn.Linear(hidden, CLASSES))

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor], _: int) -> None:
        self.log("acc", (self.network(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), 0.005)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def blobs() -> NodeDataModule:
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(CLASSES, WIDTH, generator=generator)

    def around(labels: Tensor) -> TensorDataset:
        return TensorDataset(centres[labels] + torch.randn(len(labels), WIDTH, generator=generator), labels)

    sites = [around(torch.full([8 * STEPS_PER_EPOCH], label)) for label in range(CLASSES)]
    return NodeDataModule(sites, around(torch.arange(64) % CLASSES), batch_size=8)


def train(
    folder: Path, mishap: Mishap | None, epochs: int, pace: float, strategy: dict[str, Any], hidden: int = 32
) -> None:
    rank = os.environ["NODE_RANK"]
    gossip = GossipStrategy(**{"nodes": HOSTS, "algorithm": "dsgd", "on_failure": "continue", **strategy})
    saver = ModelCheckpoint(folder, "last", enable_version_counter=False)
    callbacks = [_Witness(folder / f"steps{rank}", mishap, pace), saver]
    options = {"limit_val_batches": None, "enable_checkpointing": True, "accelerator": "cpu"}
    trainer = bare_trainer(strategy=gossip, num_nodes=HOSTS, max_epochs=epochs, callbacks=callbacks, **options)
    torch.manual_seed(int(rank))
    trainer.fit(module := Blobs(hidden), data := blobs())
    result = {
        "accuracy": trainer.validate(module, data, verbose=False)[0]["acc"],
        "weights": torch.cat([each.flatten() for each in module.parameters()]).tolist(),
        "rate": trainer.optimizers[0].param_groups[0]["lr"] if trainer.optimizers else None,
        "absences": gossip.absences,
    }
    (folder / f"result{rank}.json").write_text(json.dumps(result))


class _Witness(Callback):
    """Notes the time of each step, and brings the mishap about."""

    def __init__(self, file: Path, mishap: Mishap | None, pace: float) -> None:
        self._file, self._mishap, self._pace = file, mishap, pace

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._enter("join", trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        with self._file.open("a") as stream:
            print(trainer.global_step, time.monotonic(), file=stream)
        self._enter("step", trainer)
        time.sleep(self._pace)

    def on_validation_start(self, trainer: Trainer, _: LightningModule) -> None:
        self._enter("validation", trainer)

    def on_save_checkpoint(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._enter("save", trainer)

    def on_train_end(self, trainer: Trainer, _: LightningModule) -> None:
        self._enter("final rounds", trainer)

    def _enter(self, phase: str, trainer: Trainer) -> None:
        if (mishap := self._mishap) and mishap.phase == phase and trainer.global_step >= mishap.step:
            self._mishap = None
            threading.Timer(mishap.delay, self._happen, [mishap.action]).start()

    def _happen(self, action: str) -> None:
        self._file.with_suffix(f".{action}").touch()
        if action == "cut":
            subprocess.run(["ip", "link", "set", INTERFACE, "down"], check=True)
        else:
            os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[action])
