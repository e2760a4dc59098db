"""The callback that reports percentiles per phase."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from litflock.callbacks.latency.figures import save_profile_figures
from litflock.callbacks.latency.phases import PhaseCallback, main_stage
from litflock.callbacks.latency.records import RequestRecord, StepRecord
from litflock.callbacks.latency.report import REPORT_VERSION, Report, build_report, describe, metrics
from litflock.callbacks.latency.timelines import CudaTimeline, HostTimeline
from litflock.common.ddp_events import hides_waits
from litflock.common.errors import UsageError
from litflock.common.formats import write_json
from litflock.common.messages import all_gather_values
from litflock.common.pacing import PacedRequests
from litflock.common.sample_counts import SampleCounters, each_loader

_LOADERS = {"train": "train_dataloader", "val": "val_dataloaders", "test": "test_dataloaders"}


class LatencyProfiler(PhaseCallback):
    """Percentiles of each step's time, split into data, copy, forward, backward, optimizer, communication and other.

    After each epoch, `reports` holds the figures since the warm-up under `"train"`, `"val"`, `"test"` or `"predict"`,
    merged over the ranks, and the loggers get `latency/p99_ms` and its kin. With a `PacedLoader`, latency runs from
    each request's due time. Add it on every rank. Under `ddp_spawn` the reports stay in the workers: use `dirpath`.

    Args:
        warmup_steps: How many steps of each stage are left out at its start.
        warmup_epochs: How many training epochs are left out as well.
        dirpath: A folder for `latency.json` and the figures.
        verbose: Whether to print a table at the end.
        clock: Monotonic seconds, in place of `time.perf_counter` and of CUDA events.

    Example:
        >>> import lightning.pytorch as L
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> profiler = LatencyProfiler(verbose=False)
        >>> trainer = L.Trainer(max_steps=30, callbacks=[profiler], logger=False, enable_checkpointing=False,
        ...                     enable_progress_bar=False, enable_model_summary=False, devices=1)
        >>> trainer.fit(BoringModel())
        >>> profiler.reports["train"]["steps"]
        20
    """

    #: It gathers over `torch.distributed`, so gossip refuses it in a job that has no such group.
    needs_process_group = True

    def __init__(
        self,
        warmup_steps: int = 10,
        *,
        warmup_epochs: int = 0,
        dirpath: str | Path | None = None,
        verbose: bool = True,
        clock: Callable[[], float] | None = None,
    ) -> None:
        if warmup_steps < 0 or warmup_epochs < 0:
            raise UsageError(f"The warm-up is {warmup_steps} steps and {warmup_epochs} epochs. Give 0 or more of each.")
        self.warmup_steps, self.warmup_epochs = warmup_steps, warmup_epochs
        self.dirpath, self.verbose, self.clock = dirpath, verbose, clock
        self.reports: dict[str, Report] = {}
        self._reset(torch.device("cpu"))

    def _reset(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda" and self.clock is None
        self._timeline = CudaTimeline(device) if on_gpu else HostTimeline(self.clock or time.perf_counter)
        self._phase_changed = self._timeline.switch
        self._records: dict[str, StepRecord] = {}
        self._steps_seen: Counter[str] = Counter()
        self._paced: dict[str, dict[int, PacedRequests]] = {}
        self._sample_counters: dict[str, SampleCounters] = {}

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._detach()
        self._reset(trainer.strategy.root_device)
        super().setup(trainer, pl_module, stage)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._timeline.pause()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        fresh = {name: self.reports[name] for name in self._records if name in self.reports}
        if main_stage(trainer) not in fresh:
            rank_zero_warn(
                f"LatencyProfiler measured nothing: all {self._steps_seen[main_stage(trainer)]} steps were warm-up. "
                "Run for longer, or lower warmup_steps or warmup_epochs."
            )
        self._reset(torch.device("cpu"))
        if not trainer.is_global_zero or not fresh:
            return
        if self.verbose:
            print("\n\n".join(describe(report, f"Latency of {name}") for name, report in fresh.items()))
        if self.dirpath is not None:
            folder = Path(self.dirpath).expanduser()
            write_json(folder / "latency.json", self.reports, version=REPORT_VERSION)
            save_profile_figures(self.reports, folder)

    @override
    def _loop_started(self, trainer: Trainer, stage: str) -> None:
        self._timeline.pause()
        if stage not in self._records:
            self._records[stage] = StepRecord(hides_waits(trainer))
            self.reports.pop(stage, None)
        loaders = getattr(trainer, _LOADERS.get(stage, "predict_dataloaders"))
        self._paced[stage] = {i: each for i, each in enumerate(each_loader(loaders)) if isinstance(each, PacedRequests)}
        self._sample_counters[stage] = SampleCounters(loaders, combined=stage == "train")

    @override
    def _step_ended(self, trainer: Trainer, stage: str, batch: Any, loader: int) -> None:
        record, paced = self._records[stage], self._paced[stage].get(loader)
        request = paced.request if paced else None
        self._steps_seen[stage] += 1
        warm = self._steps_seen[stage] > self.warmup_steps
        warm = warm and (stage != "train" or trainer.current_epoch >= self.warmup_epochs)
        slept = 0.0
        if paced and request:
            self._timeline.wait_for_device()  # a request is served only when its result is there
            warm, slept = warm and request.measured, request.slept
            if warm:
                record.requests = record.requests or RequestRecord()
                record.requests.add(request, paced.clock())
        samples = self._sample_counters[stage](batch, loader)
        self._timeline.end_step(partial(_add_step, record, samples, slept) if warm else None)

    @override
    def _loop_ended(self, trainer: Trainer, stage: str) -> None:
        self._timeline.pause()
        if report := build_report(_from_every_rank(self._records[stage], trainer)):
            self.reports[stage] = report
            prefix = "latency/" if stage == main_stage(trainer) else f"latency/{stage}_"
            _log(trainer, {prefix + name: float(value) for name, value in metrics(report).items()})


def _add_step(record: StepRecord, samples: int | None, slept: float, seconds: dict[str, float]) -> None:
    if slept:  # the pause before a request looks like a slow loader
        seconds["data"] = max(0.0, seconds.get("data", 0.0) - slept)
    record.add(seconds, samples)


def _from_every_rank(record: StepRecord, trainer: Trainer) -> list[StepRecord]:
    if trainer.world_size == 1 or not dist.is_initialized():
        return [record]
    with torch.inference_mode(False):  # gloo writes into the tensors from another thread
        return [StepRecord.from_values(values) for values in all_gather_values(record.values())]


def _log(trainer: Trainer, figures: dict[str, float]) -> None:
    # `LightningModule.log` is not allowed in predict, and would reduce over ranks what is merged already.
    trainer.callback_metrics.update({key: torch.tensor(value) for key, value in figures.items()})
    for logger in trainer.loggers:
        logger.log_metrics({**figures, "epoch": trainer.current_epoch}, step=trainer.global_step)
        logger.save()
