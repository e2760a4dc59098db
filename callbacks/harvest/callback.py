"""The callback that ties a strategy's idle gaps to a background job."""

import itertools
import os
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import OptimizerCallable
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.utils.data import Dataset
from typing_extensions import override

from litflock.callbacks.harvest.ambient import AmbientState
from litflock.callbacks.harvest.data import background_batches
from litflock.callbacks.harvest.job import BACKGROUND_VERSION, BackgroundJob
from litflock.callbacks.harvest.pacing import Pacer
from litflock.callbacks.harvest.report import job_figures, rank_figures
from litflock.callbacks.harvest.steps import StepWatcher
from litflock.callbacks.harvest.worker import SlicedWorker
from litflock.callbacks.sites import log_folder, ranks_may_be_strangers
from litflock.common.atomic import atomic_path
from litflock.common.checkpoints import load_checkpoint
from litflock.common.ddp_events import events_of
from litflock.common.errors import UsageError
from litflock.common.formats import check_version
from litflock.common.lightning import PortableCallback
from litflock.common.messages import all_gather_values

STATE_VERSION = 1
#: Background steps before the foreground starts. They time the slices, and show a broken job at once.
TIMING_STEPS = 3


class IdleHarvester(PortableCallback):
    """Trains a background model while this rank waits for others, under burst, gossip or DDP.

    Each rank trains its own copy and saves it as `background-rankN.ckpt`. The foreground's results do not change.

    Args:
        background: A LightningModule, or an `nn.Module` to train as a classifier. `None` only measures the gaps.
        data: A data set, a data module or a loader. By default the background's `train_dataloader`, or else the
            foreground's data set.
        batch_size: The background's batch, unless `data` is a loader.
        optimizer: Builds the optimizer from the parameters. By default the module's own, or SGD at 0.01 with momentum.
        warmup_steps: Steps to let pass before measuring.
        measure_steps: Steps over which each gap's median is taken. Harvesting begins after them.
        max_slowdown: Back off when the foreground's step takes more than this times its measured time.
        dirpath: Where the background models go. By default `background` in the Trainer's log folder.
        seed: For the background's own random numbers.

    Attributes:
        report: The figures as of the latest epoch, on every rank, with each rank's own under `"ranks"`.
        paused: Set it between steps to rest the background. Such steps count as undisturbed in the report.

    Warning:
        The background's learning-rate schedule and hooks do not run. A data set that keeps a random generator of its
        own must not be shared with the foreground: pass a second one as `data`.

    Example:
        >>> import lightning as L
        >>> harvester = IdleHarvester(background=nn.Sequential(nn.Flatten(), nn.Linear(784, 10)))
        >>> trainer = L.Trainer(strategy="ddp", accelerator="cpu", devices=2, callbacks=[harvester])
    """

    #: It gathers over `torch.distributed`, so gossip refuses it in a job that has no such group.
    needs_process_group = True
    #: Gossip then keeps its state out of what it hands to another host.
    state_holds_paths = True

    def __init__(
        self,
        background: nn.Module | None = None,
        data: Dataset | LightningDataModule | Iterable[Any] | None = None,
        *,
        batch_size: int = 16,
        optimizer: OptimizerCallable | None = None,
        warmup_steps: int = 100,
        measure_steps: int = 100,
        max_slowdown: float = 1.1,
        dirpath: str | os.PathLike[str] | None = None,
        seed: int = 0,
    ) -> None:
        limits = {"batch_size": (batch_size, 1), "warmup_steps": (warmup_steps, 0)}
        limits |= {"measure_steps": (measure_steps, 1), "seed": (seed, 0)}
        for name, (value, least) in limits.items():
            if not isinstance(value, int) or value < least:
                raise UsageError(f"IdleHarvester's {name} must be a whole number of at least {least}, not {value!r}.")
        if not max_slowdown >= 1:
            raise UsageError(f"max_slowdown is a ratio of at least 1, such as 1.1 for 10% slower, not {max_slowdown}.")
        if background is not None and not isinstance(background, nn.Module):
            raise UsageError(f"background must be a LightningModule or an nn.Module, not {type(background).__name__}.")
        self.background, self.data, self.batch_size, self.optimizer = background, data, batch_size, optimizer
        self.warmup_steps, self.measure_steps, self.max_slowdown = warmup_steps, measure_steps, max_slowdown
        self.dirpath, self.seed = dirpath, seed
        self.report: dict[str, Any] = {}
        self.paused = False
        self._folder: Path | None = None
        self._watcher = self._new_watcher(None, torch.device("cpu"))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_watcher": self._new_watcher(None, torch.device("cpu"))}

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"format_version": STATE_VERSION, "folder": str(self._folder)} if self._folder else {}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict, "IdleHarvester's saved state", version=STATE_VERSION)
        self._folder = Path(state_dict["folder"])

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        device, worker = trainer.strategy.root_device, None
        if self.background is not None:
            if set(map(id, self.background.parameters())) & set(map(id, pl_module.parameters())):
                raise UsageError("The background model shares weights with the foreground. Give it its own.")
            worker = self._start_worker(trainer, self.background, device)
        self._watcher = self._new_watcher(worker, device)
        events_of(trainer).listeners.append(self._watcher)
        if worker is not None:
            worker.run_steps(TIMING_STEPS)

    @override
    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._watcher.paused = self.paused
        self._watcher.begin_step()

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        self._watcher.end_step()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watcher.interrupt()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watcher.interrupt()
        own, losses = self._own_figures(), self._own_losses()
        # A loss tells of the records that it was computed on.
        ranks = _from_every_rank(trainer, own if ranks_may_be_strangers(trainer) else own | losses)
        ranks[trainer.global_rank] = own | losses
        figures = job_figures(ranks)
        self.report = {**figures, "ranks": ranks}
        for logger in trainer.loggers:
            logger.log_metrics({f"harvest/{key}": value for key, value in figures.items()}, step=trainer.global_step)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._save_background(trainer)
        self._watcher.interrupt()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_background(trainer)
        if self._worker is not None and self.report and not self.report["background_images_per_step"]:
            rank_zero_warn(f"IdleHarvester trained next to nothing: {self._why_nothing()}")
        self._end(trainer)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end(trainer)

    @property
    def _worker(self) -> SlicedWorker | None:
        return self._watcher.worker

    def _new_watcher(self, worker: SlicedWorker | None, device: torch.device) -> StepWatcher:
        return StepWatcher(Pacer(self.warmup_steps, self.measure_steps, self.max_slowdown), worker, device)

    def _start_worker(self, trainer: Trainer, model: nn.Module, device: torch.device) -> SlicedWorker:
        earlier = self._file(trainer) if self._folder else None
        self._folder = self._choose_folder(trainer)
        seed = hash((self.seed, trainer.global_rank, trainer.global_step)) % 2**63
        ambient = AmbientState(seed, device)
        with ambient.swapped_in():
            batches = background_batches(self.data, model, trainer, self.batch_size)
            job = BackgroundJob(model, batches, self.optimizer, device)
        # The second place is where the file is if the run's folder has been moved.
        found = [path for path in (earlier, self._file(trainer)) if earlier and path and path.exists()]
        if found:
            content = load_checkpoint(found[0])
            check_version(content, f"background model {found[0]}", version=BACKGROUND_VERSION)
            try:
                job.restore(content)
            except (RuntimeError, ValueError) as error:
                raise UsageError(f"{found[0]} holds another background model. Use that one, or move it.") from error
        return SlicedWorker(job, ambient)

    def _choose_folder(self, trainer: Trainer) -> Path:
        if self.dirpath is not None:
            return Path(self.dirpath).expanduser().absolute()
        if self._folder is not None:
            return self._folder
        root = log_folder(trainer).absolute()
        folders = (root / (f"background-v{version}" if version else "background") for version in itertools.count())
        return next(folder for folder in folders if not any(_from_every_rank(trainer, folder.exists())))

    def _file(self, trainer: Trainer) -> Path:
        assert self._folder is not None
        return self._folder / f"background-rank{trainer.global_rank}.ckpt"

    def _save_background(self, trainer: Trainer) -> None:
        if self._worker is not None:
            self._worker.run_steps(0)  # A step that paused in the optimizer has changed only some of the weights.
            with atomic_path(self._file(trainer)) as scratch:
                torch.save(self._worker.job.checkpoint(), scratch)

    def _own_figures(self) -> dict[str, Any]:
        watcher = self._watcher
        figures = {**rank_figures(watcher.alone, watcher.harvesting), "back_offs": watcher.pacer.back_offs}
        if self._worker is not None:
            figures["background_steps"] = self._worker.job.steps
        return figures

    def _own_losses(self) -> dict[str, float]:
        if self._worker is None:
            return {}
        first, last = map(statistics.fmean, (self._worker.job.first_losses, self._worker.job.last_losses))
        return {"background_first_loss": first, "background_last_loss": last}

    def _why_nothing(self) -> str:
        if not self._watcher.harvesting.steps:
            return f"the run ended within the {self.warmup_steps + self.measure_steps} steps of warm-up and measuring."
        if not self.report["idle_ms_per_step"]:
            return "no rank ever waits. It needs burst, gossip or DDP on several processes."
        return "the gaps are too short for it. Try a smaller background model or batch."

    def _end(self, trainer: Trainer) -> None:
        listeners = events_of(trainer).listeners
        if self._watcher in listeners:
            listeners.remove(self._watcher)
        if self._worker is not None:
            self._worker.close()
            self._watcher.worker = None


def _from_every_rank(trainer: Trainer, value: Any) -> list[Any]:
    return all_gather_values(value) if trainer.world_size > 1 else [value]
