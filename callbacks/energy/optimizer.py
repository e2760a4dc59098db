"""The power-limit search, as a Lightning callback."""

import os
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from typing_extensions import override

from litflock.callbacks.energy import ranks
from litflock.callbacks.energy.control import LimitControl
from litflock.callbacks.energy.errors import DeviceError
from litflock.callbacks.energy.objectives import make_objective
from litflock.callbacks.energy.profiles import Profile, probe_rows, read_profile, write_profile
from litflock.callbacks.energy.subject import describe_job, usable_probes
from litflock.callbacks.energy.tuning import PowerLimits, Probe, Tuning, check_search_settings
from litflock.callbacks.energy.window import Window
from litflock.common.errors import UsageError
from litflock.common.formats import check_version
from litflock.common.lightning import PortableCallback

if TYPE_CHECKING:
    from zeus.optimizer.power_limit import OptimumSelector

STATE_VERSION = 1


class PowerLimitOptimizer(PortableCallback):
    """Tries GPU power limits while training goes on, keeps the best, and always puts the old limit back.

    Changing a limit needs the `zeusd` daemon (`ZEUSD_SOCK_PATH`) or SYS_ADMIN. Without that, or without a GPU, there
    is one warning and training goes on unchanged. After SIGKILL the next run, or `litflock power restore`, puts the
    limit back. Unlike GPUs get a limit per model.

    Example:
        >>> import lightning as L
        >>> optimizer = PowerLimitOptimizer(max_slowdown=1.1, profile_path="power_profile.json")
        >>> trainer = L.Trainer(callbacks=[optimizer], logger=False)
        >>> optimizer.chosen  # each GPU model's limit in watts, once `trainer.fit` has ended the search
        {}

    Args:
        max_slowdown: The longest step allowed, as a multiple of the step at the highest limit. For the default
            objective it is `ZEUS_MAX_SLOWDOWN`, or 1.1; the others have no bound unless one is given.
        objective: "slowdown" (the least energy within `max_slowdown`), "energy", "time" or "cost" (Zeus's).
        eta_knob: The weight of energy against time in "cost", from 0 to 1. Giving it selects that objective.
        optimum_selector: A Zeus `OptimumSelector`, in place of the three above.
        power_limits: The limits to choose from in watts, or a list for each GPU model's name. Only these can take
            a GPU above the limit that the run finds set.
        pl_step: Without `power_limits`, the range up to that limit is covered in steps of this many watts.
        exhaustive: Try every limit, and not only those that could be the best.
        warmup_steps: Optimizer steps left out after each change of the limit.
        profile_steps: Optimizer steps measured for each limit, at least.
        profile_path: A file that keeps the measurements, so that the next run of the same job needs no probes.
        gpu_indices: The visible GPUs that each process uses. By default, the one that it trains on.
        strict: Raise an error where there would be a warning at set-up.
    """

    #: Its figures cover all ranks, so gossip refuses it where a host may be lost.
    needs_every_process = True

    def __init__(
        self,
        max_slowdown: float | None = None,
        *,
        objective: str | None = None,
        eta_knob: float | None = None,
        optimum_selector: "OptimumSelector | None" = None,
        power_limits: PowerLimits = None,
        pl_step: int = 25,
        exhaustive: bool = False,
        warmup_steps: int = 10,
        profile_steps: int = 40,
        profile_path: str | Path | None = None,
        gpu_indices: list[int] | None = None,
        strict: bool = False,
    ) -> None:
        self.objective = make_objective(objective, max_slowdown, eta_knob, optimum_selector)
        self.power_limits = check_search_settings(power_limits, pl_step, warmup_steps, profile_steps)
        self.pl_step, self.exhaustive = pl_step, exhaustive
        self.warmup_steps, self.profile_steps = warmup_steps, profile_steps
        self.profile_path = None if profile_path is None else Path(profile_path).expanduser()
        self.gpu_indices, self.strict = gpu_indices, strict
        #: Each GPU model's limit in watts. Empty until the search has ended.
        self.chosen: dict[str, int] = {}
        #: The measurements of one optimizer step so far.
        self.probes: list[Probe] = []
        #: What they are measurements of: GPUs, network, batch size and precision.
        self.subject: dict[str, Any] = {}
        self._control: LimitControl | None = None
        self._profile: Profile | None = None
        self._tuning: Tuning | None = None
        self._window: Window | None = None
        self._limits: dict[str, int] = {}
        self._writes_profile = False
        self._step = 0

    @property
    def searching(self) -> bool:
        """Whether a probe is in progress."""
        return self._window is not None

    @property
    def summary(self) -> str | None:
        """The outcome of the search in words, or None if there was no search."""
        if self._tuning is None:
            return None
        if self.chosen:
            return self._tuning.summary(self.probes)
        return f"The power-limit search did not finish (probes: {len(self.probes)})."

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self.chosen, self._tuning = {}, None
        self._profile = self._read_profile(trainer)
        gpus = ranks.find_gpus(trainer, self.gpu_indices)
        if gpus.problem:
            self._warn_or_raise(trainer, gpus.problem, ranks.without_gpu(gpus.problem))
            return
        self._control = LimitControl(trainer, gpus)
        try:
            self._control.take(self.power_limits, self.pl_step)
        except DeviceError as error:
            self._close()
            self._warn_or_raise(trainer, str(error), f"{error} The run goes on, with no change of power limits.")

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._control is not None:
            self._control.guard.watch_signals()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._tuning is None and self._control is not None:
            self._begin(
                trainer, self._control, describe_job(trainer, pl_module, batch, self._control.counts), batch_idx
            )
        if self._window is not None:
            self._window.resume()

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._window is not None:
            steps, self._step = trainer.global_step - self._step, trainer.global_step
            if self._window.record(steps):
                self._end_probe(trainer, self._window)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pause()

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._pause()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pause()
        self._log_limits(trainer)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._window is not None:
            rank_zero_info(self.summary)
        self._close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"format_version": STATE_VERSION, "subject": self.subject, "probes": [asdict(p) for p in self.probes]}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict, "checkpoint's PowerLimitOptimizer state", version=STATE_VERSION)
        self.subject, self.probes = state_dict["subject"], [Probe(**probe) for probe in state_dict["probes"]]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_control": None, "_window": None}

    def _read_profile(self, trainer: Trainer) -> Profile | None:
        """Rank 0 reads for all, since other hosts may not have the file. It sends only the checked measurements."""
        profile, mistake = None, None
        if trainer.is_global_zero and self.profile_path is not None and os.path.lexists(self.profile_path):
            try:
                profile = asdict(read_profile(self.profile_path))
            except UsageError as error:
                mistake = error
        profile, failed = ranks.gather(trainer, [profile, mistake is not None])[0]
        if failed:
            raise mistake or UsageError("Rank 0 cannot read its power profile, and says why.")
        return profile and Profile(**{**profile, "probes": [Probe(**probe) for probe in profile["probes"]]})

    def _begin(self, trainer: Trainer, control: LimitControl, subject: dict[str, Any], batch_idx: int) -> None:
        if batch_idx > 0 and self.subject:  # resumed in mid-epoch, perhaps on its short last batch
            subject["batch_size"] = self.subject["batch_size"]
        if subject != self.subject:
            self.subject, self.probes = subject, []
        candidates = control.candidates
        self._writes_profile = self.profile_path is not None and self._profile is None
        if self._profile is not None:
            try:
                probes, fixed = usable_probes(self._profile, subject, control, self.power_limits)
            except UsageError as error:
                foreign = f"The power profile {self.profile_path} is of something else: {error}. Give another path."
                self._warn_or_raise(
                    trainer, foreign, f"{foreign} This run measures afresh, and leaves the file as it is."
                )
            else:
                self.probes = probes if fixed or len(probes) >= len(self.probes) else self.probes
                candidates, self._writes_profile = fixed or candidates, not fixed
        self._tuning = Tuning(candidates, control.counts, self.objective, self.exhaustive)
        self._step = trainer.global_step
        self._advance(trainer)

    def _advance(self, trainer: Trainer) -> None:
        """Start the next probe, or settle on the best limits."""
        assert self._tuning is not None and self._control is not None
        self._close_window()
        self._limits, final = self._tuning.decide(self.probes)
        try:
            self._control.set_limits(self._limits)
        except DeviceError as error:
            self._stop_search(trainer, str(error))
            return
        self._log_limits(trainer)
        if final:
            self.chosen = self._limits
            rank_zero_info(self.summary)
        else:
            counters = [gpu.joules for gpu in self._control.gpus.own]
            synchronize = partial(ranks.synchronize, trainer.strategy.root_device)
            self._window = Window(counters, synchronize, self.warmup_steps, self.profile_steps)

    def _end_probe(self, trainer: Trainer, window: Window) -> None:
        assert self._control is not None
        reports = ranks.gather(
            trainer, [self._control.holding, bool(window.problem), window.watts, *window.step_time()]
        )
        holding, problems, watts, times, errors = zip(*reports, strict=True)
        if not all(holding):  # the job is on its way out
            self._close()
        elif any(problems):
            self._stop_search(trainer, str(ranks.first_problem(trainer, window.problem)))
        elif None in watts:
            window.skip_time()
        else:
            time, error = max(zip(times, errors, strict=True))
            self.probes.append(Probe(self._limits, sum(watts) * time, time, error))
            self._write_profile(trainer)
            self._advance(trainer)

    def _write_profile(self, trainer: Trainer) -> None:
        if self._writes_profile and self.profile_path is not None and trainer.is_global_zero:
            try:
                write_profile(self.profile_path, self.subject, probe_rows(self.probes))
            except OSError as error:
                message = f"Cannot write the power profile {self.profile_path} ({error.strerror}). Give another path."
                ranks.warn_once(trainer, message)

    def _log_limits(self, trainer: Trainer) -> None:
        if self._control is None or not self._limits:
            return
        counts = self._control.counts
        mean = sum(counts[model] * watts for model, watts in self._limits.items()) / sum(counts.values())
        each = {f"power/limit_watts_{'_'.join(model.split())}": watts for model, watts in self._limits.items()}
        ranks.log(trainer, {"power/limit_watts": mean, **(each if len(each) > 1 else {})})

    def _warn_or_raise(self, trainer: Trainer, error: str, warning: str) -> None:
        if self.strict:
            raise UsageError(error)
        ranks.warn_once(trainer, warning)

    def _stop_search(self, trainer: Trainer, problem: str) -> None:
        ranks.warn_once(trainer, f"{problem} The power-limit search stops, and training goes on.")
        self._close()

    def _pause(self) -> None:
        if self._window is not None:
            self._window.pause()

    def _close_window(self) -> None:
        if self._window is not None:
            self._window.close()
        self._window = None

    def _close(self) -> None:
        self._close_window()
        if self._control is not None:
            self._control.close()
        self._control, self._limits = None, {}
