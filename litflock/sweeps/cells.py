"""One cell of a sweep: a training run in fresh processes, and how it ended."""

import contextlib
import os
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from litflock.common.errors import UsageError
from litflock.config.secrets import shown, without_secrets
from litflock.launching.processes import RankError, run_on_ranks
from litflock.runs.config import RunConfig
from litflock.runs.costs import with_costs
from litflock.runs.folder import RunFolder
from litflock.runs.parts import DEFAULT_RULE, JobConfig, gossip_defaults
from litflock.sweeps.grid import Grid, point_name

_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can't allocate memory|not enough memory|bad_alloc|ALLOC_FAILED")


@dataclass(frozen=True, kw_only=True)
class Machine:
    cores: int
    gpus: int
    #: For each process on the CPU. It is the same in all cells, so that two devices are twice one.
    threads: int
    oversubscribe: bool

    def uses_gpus(self, job: JobConfig) -> bool:
        return job.accelerator in ("cuda", "gpu") or (job.accelerator == "auto" and self.gpus > 0)

    def lacks(self, job: JobConfig) -> str | None:
        if self.uses_gpus(job):
            return f"It needs {job.devices} GPUs, and there are {self.gpus}." if job.devices > self.gpus else None
        if (needed := job.devices * self.threads) > self.cores and not self.oversubscribe:
            return f"It needs {needed} cores, and there are {self.cores}. --oversubscribe runs it all the same."
        return None


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


class Cell:
    """`status` is pending, ok, failed, out_of_memory or unavailable. `reason` explains the last three."""

    def __init__(self, point: dict[str, Any], grid: Grid, sweep_folder: Path, default_rule: str = DEFAULT_RULE) -> None:
        self.point = without_secrets(point)
        self.name = point_name(self.point)
        self.folder = RunFolder(sweep_folder / "cells" / self.name)
        # The first releases named a cell with its secrets.
        if (earlier := self.folder.path.with_name(point_name(point))).exists() and not self.folder.path.exists():
            earlier.rename(self.folder.path)
        self.status, self.reason = "pending", ""
        self.is_users_mistake = False
        self.results: dict[str, Any] | None = None
        self.config: RunConfig | None = None
        try:
            config = grid.config_at(point)
        except UsageError as error:
            self._fail(error)
            return
        if config.job.strategy == "gossip":
            config = config.with_defaults(**gossip_defaults(default_rule))
        names_warmup = {"latency_warmup_epochs", "latency_warmup_steps"} & {*grid.fixed, *point}
        if not names_warmup and config.job.epochs != 1 and not config.job.has_own_length:
            config = config.replace(latency_warmup_epochs=1, latency_warmup_steps=1)
        if config.tracking.logger == "wandb":
            config = config.with_defaults(wandb_group=sweep_folder.resolve().name).replace(wandb_name=self.name)
        self.config = config.replace(out=str(self.folder.path), latency=True, resume=True, overwrite=False)

    @property
    def values(self) -> set[str]:
        return {f"{name}={value!r}" for name, value in self.point.items()}

    def load(self) -> None:
        """Take up the results, if the cell has finished."""
        if self.config is not None and self.folder.results.exists():
            self.results, self.status = with_costs(self.folder.read_results(), self.config.costs), "ok"

    def run(self, machine: Machine) -> None:
        assert self.config is not None
        if self._train_in_processes(self.config, machine, one_step=False):
            self.load()

    def can_start(self, machine: Machine) -> bool:
        """Take one step in a scratch folder. If that fails, the cell has its status and reason."""
        assert self.config is not None
        with tempfile.TemporaryDirectory() as scratch:
            trial = self.config.replace(out=scratch, logger="csv", wandb_checkpoints=False)
            return self._train_in_processes(trial, machine, one_step=True)

    def _train_in_processes(self, config: RunConfig, machine: Machine, *, one_step: bool) -> bool:
        if lack := machine.lacks(config.job):
            self.status, self.reason = "unavailable", lack
            return False
        config.job.folder.mkdir(parents=True, exist_ok=True)
        log = config.job.folder / "log.txt"
        threads = None if machine.uses_gpus(config.job) else machine.threads
        try:
            run_on_ranks(_train, config.job.devices, config, threads, log, one_step)
        except (UsageError, RankError) as error:
            with log.open("a", encoding="utf-8") as stream:
                print(shown(error), file=stream)
            self._fail(error)
            return False
        return True

    def _fail(self, error: Exception) -> None:
        self.is_users_mistake = isinstance(error, UsageError)
        self.status = "out_of_memory" if _OUT_OF_MEMORY.search(str(error)) else "failed"
        # A traceback ends with its error, which may run over several lines. Its frames are indented.
        after_frames = re.split(r"^  .*\n", shown(error) + "\n", flags=re.MULTILINE)
        self.reason = " ".join(next(part for part in reversed(["", *after_frames]) if part.strip()).split())[:400]


def _train(config: RunConfig, threads: int | None, log: Path, one_step: bool) -> None:
    with log.open("a") as stream:
        for standard in (sys.stdout, sys.stderr):
            os.dup2(stream.fileno(), standard.fileno())

    import torch
    from lightning.pytorch.callbacks import LambdaCallback

    from litflock.runs.training import run

    if threads:
        torch.set_num_threads(threads)
    with contextlib.suppress(_HasStepped):
        run(config, [LambdaCallback(on_train_batch_end=_stop)] if one_step else [])


class _HasStepped(Exception):
    """Ends a trial, with no validation or final rounds."""


def _stop(trainer: Any, *_: Any) -> None:
    trainer.strategy.barrier()
    raise _HasStepped
