"""Who takes part on the throttled links, and one run of a contender as one of three sites."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.utils.data import ConcatDataset, DataLoader, Dataset

from litflock.datamodules import NodeDataModule
from litflock.scripts.benchmarks.hosts import INTERFACE
from litflock.scripts.benchmarks.timing import bare_trainer
from litflock.strategies import GossipStrategy

SITES = 3


@dataclass(frozen=True)
class Contender:
    #: One of litflock's rules, "ddp", or "powersgd" for DDP with torch's hook.
    rule: str
    steps: int
    lr: float = 0.002
    local_steps: int = 1
    rank: int = 0


class Meter(Callback):
    """From the first step's start: the time, and the bytes that this host's interface has sent, after each step."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.on_wire: list[int] = []
        self._counter = Path(f"/sys/class/net/{INTERFACE}/statistics/tx_bytes")

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        trainer.strategy.barrier()
        self._began, self._sent_before = time.perf_counter(), self._sent()

    def on_train_batch_end(self, *_: Any) -> None:
        self.seconds.append(time.perf_counter() - self._began)
        self.on_wire.append(self._sent() - self._sent_before)

    def _sent(self) -> int:
        return int(self._counter.read_text()) if os.environ["GLOO_SOCKET_IFNAME"] == INTERFACE else 0


class _PowerSGD(Callback):
    """Lightning registers a hook only on a GPU."""

    def __init__(self, rank: int) -> None:
        self._state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=rank, start_powerSGD_iter=2)

    def on_fit_start(self, trainer: Trainer, _: LightningModule) -> None:
        trainer.strategy.model.register_comm_hook(self._state, powerSGD_hook.powerSGD_hook)  # type: ignore[union-attr,operator]


def fit(
    contender: Contender, module: LightningModule, sites: list[Dataset[Any]], batch: int, *callbacks: Callback
) -> Any:
    """Every rank calls it. Returns the strategy. A lone process stands in for all sites, for quicker tuning."""
    hosts = dist.get_world_size()
    options = {"accelerator": "cpu", "num_nodes": hosts, "max_epochs": -1, "max_steps": contender.steps}
    if contender.rule in ("ddp", "powersgd"):
        hook = [_PowerSGD(contender.rank)] if contender.rule == "powersgd" else []
        strategy = DDPStrategy(gradient_as_bucket_view=True)
        trainer = bare_trainer(
            strategy=strategy, use_distributed_sampler=False, callbacks=[*hook, *callbacks], **options
        )
        # Both are linear in the sites' gradients, so one process can take their joined batch.
        own = ConcatDataset[Any](sites[dist.get_rank() :: hosts])
        trainer.fit(module, DataLoader(own, batch * SITES // hosts, shuffle=True, drop_last=True))
    else:
        gossip = GossipStrategy(SITES, algorithm=contender.rule, local_steps=contender.local_steps, final_rounds=0)
        trainer = bare_trainer(strategy=gossip, callbacks=list(callbacks), **options)
        trainer.fit(module, datamodule=NodeDataModule(sites, batch_size=batch))
    return trainer.strategy
