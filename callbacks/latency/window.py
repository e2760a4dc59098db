"""The callback that captures a few steps in full detail."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.profilers import PyTorchProfiler
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from litflock.callbacks.latency.phases import PhaseCallback, main_stage
from litflock.callbacks.latency.records import PHASES
from litflock.callbacks.sites import log_folder
from litflock.common.atomic import atomic_path
from litflock.common.errors import UsageError
from litflock.common.lightning import is_instance


class ProfilerWindow(PhaseCallback):
    """Captures `steps` steps from step `start` (counted from 0), with their phases named, and slows no others.

    Args:
        start: The first step to capture, among those of this call to `fit`, `validate`, `test` or `predict`.
        steps: How many.
        mode: `"trace"` writes a `torch.profiler` trace per rank, for Perfetto; `trace_path` then names the file.
            `"nvtx"` marks NVTX ranges between a CUDA profiler start and stop, for
            `nsys profile --capture-range=cudaProfilerApi`.
        dirpath: The traces' folder. By default the Trainer's `log_dir`.

    Example:
        >>> import lightning.pytorch as L
        >>> trainer = L.Trainer(callbacks=[ProfilerWindow(start=250, steps=10, dirpath="traces")])
    """

    def __init__(
        self,
        start: int = 250,
        steps: int = 10,
        *,
        mode: Literal["trace", "nvtx"] = "trace",
        dirpath: str | Path | None = None,
    ) -> None:
        if start < 0 or steps < 1:
            raise UsageError(f"Cannot capture {steps} steps from step {start}. Give start >= 0 and steps >= 1.")
        if mode not in ("trace", "nvtx"):
            raise UsageError(f"Unknown capture mode {mode!r}. Choose from: trace, nvtx.")
        self.start, self.steps, self.mode, self.dirpath = start, steps, mode, dirpath
        self.trace_path: Path | None = None
        self._phase_changed = self._name_range
        self._done = 0
        self._folder = Path()
        self._capture: ExitStack | None = None
        self._range: ExitStack | None = None

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.mode == "nvtx" and trainer.strategy.root_device.type != "cuda":
            raise UsageError("NVTX ranges need a CUDA device. Use mode='trace' here.")
        if is_instance(trainer.profiler, PyTorchProfiler):  # type: ignore[attr-defined]
            raise UsageError("torch runs one profiler at a time. Remove Trainer(profiler=...) or ProfilerWindow.")
        super().setup(trainer, pl_module, stage)
        self._done = 0
        self._folder = Path(self.dirpath).expanduser() if self.dirpath else log_folder(trainer)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        if self._done < self.start + self.steps and (self._done > self.start or self.trace_path is None):
            rank_zero_warn(
                f"The run ended after {self._done} steps, so ProfilerWindow captured {max(0, self._done - self.start)} "
                f"of its {self.steps}. Lower start={self.start}, or run for longer."
            )

    @override
    def _detach(self) -> None:
        self._close()
        super()._detach()

    @override
    def _loop_started(self, trainer: Trainer, stage: str) -> None:
        if stage == main_stage(trainer):
            self._open_if_due(trainer, stage)

    @override
    def _step_ended(self, trainer: Trainer, stage: str, batch: Any, loader: int) -> None:
        if stage != main_stage(trainer):
            return
        self._done += 1
        if self._done == self.start + self.steps:
            self._close()
        # Now rather than at the next step's start, which comes after its batch is loaded and copied.
        self._open_if_due(trainer, stage)

    def _name_range(self, phase: str) -> None:
        if self._range is not None:
            self._range.close()
            if phase != "other":
                named: AbstractContextManager[Any]
                named = _nvtx_range(phase) if self.mode == "nvtx" else torch.profiler.record_function(phase)
                self._range.enter_context(named)

    def _open_if_due(self, trainer: Trainer, stage: str) -> None:
        if self._done != self.start or self._capture is not None:
            return
        device = trainer.strategy.root_device
        name = f"trace-{stage}-rank{trainer.global_rank}.json"
        self._capture = ExitStack()
        self._capture.enter_context(_nsight(device) if self.mode == "nvtx" else self._trace(device, name))
        self._range = self._capture.enter_context(ExitStack())

    def _close(self) -> None:
        capture, self._capture, self._range = self._capture, None, None
        if capture is not None:
            capture.close()

    @contextmanager
    def _trace(self, device: torch.device, name: str) -> Iterator[None]:
        activities = [torch.profiler.ProfilerActivity.CPU]
        activities += [torch.profiler.ProfilerActivity.CUDA] * (device.type == "cuda")
        with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
            yield
        with atomic_path(self._folder / name) as scratch:
            profile.export_chrome_trace(str(scratch))
            trace = json.loads(scratch.read_text(encoding="utf-8", errors="replace"), strict=False)
            _give_phases_a_row(trace["traceEvents"])
            scratch.write_text(json.dumps(trace), encoding="utf-8")
        self.trace_path = self._folder / name


def _give_phases_a_row(events: list[dict[str, Any]]) -> None:
    """torch's own `Optimizer.step` range straddles several phases, and viewers drop ranges that do not nest."""
    phases = [event for event in events if event.get("cat") == "user_annotation" and event["name"] in PHASES]
    for event in phases:
        event["tid"] = 1
    if phases:
        events.append({"ph": "M", "name": "thread_name", "pid": phases[0]["pid"], "tid": 1, "args": {"name": "phases"}})


@contextmanager
def _nsight(device: torch.device) -> Iterator[None]:
    torch.cuda.synchronize(device)
    torch.cuda.profiler.start()
    yield
    torch.cuda.synchronize(device)
    torch.cuda.profiler.stop()


@contextmanager
def _nvtx_range(name: str) -> Iterator[None]:
    # Not push and pop, which must be on one thread: DDP's wait is reported from autograd's.
    handle = torch.cuda.nvtx.range_start(name)
    yield
    torch.cuda.nvtx.range_end(handle)
