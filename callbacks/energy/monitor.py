"""The energy of a run, as a Lightning callback."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from litflock.callbacks.energy import ranks
from litflock.callbacks.energy.counters import BackgroundCounter
from litflock.callbacks.energy.errors import DeviceError
from litflock.callbacks.energy.ledger import INCOMPLETE, Ledger, Totals, added, figures, over_ranks
from litflock.callbacks.energy.rapl import cpu_counters
from litflock.common.formats import check_version
from litflock.common.lightning import PortableCallback
from litflock.common.sample_counts import SampleCounters

STATE_VERSION = 1


class EnergyMonitor(PortableCallback):
    """Logs joules, seconds, mean watts and joules per sample, per epoch and per run, for each phase apart.

    It reads GPUs through Zeus, and CPU packages and DRAM where RAPL is readable. Figures are summed over ranks, with
    each device counted once, and survive a resume. A counter covers its whole device, other programs' use included.
    What cannot be measured is left out, after one warning.

    Example:
        >>> import lightning as L
        >>> monitor = EnergyMonitor()
        >>> trainer = L.Trainer(callbacks=[monitor], logger=False)
        >>> monitor.joules is None  # until `trainer.fit` has measured something
        True

    Args:
        gpu_indices: The visible GPUs that each process uses. By default, the one that it trains on.
        cpu: Whether to count CPU packages and DRAM.
    """

    #: Its figures cover all ranks, so gossip refuses it where a host may be lost.
    needs_every_process = True

    def __init__(self, gpu_indices: list[int] | None = None, cpu: bool = True) -> None:
        self.gpu_indices, self.cpu = gpu_indices, cpu
        self._run: Totals = {}
        self._epoch: Totals = {}
        self._needs_gpu = False
        self._ledger: Ledger | None = None
        self._gpus = ranks.JobGpus()
        self._cpus: dict[str, BackgroundCounter] = {}
        self._failure: str | None = None
        self._sample_counters: dict[str | None, SampleCounters] = {}

    @property
    def totals(self) -> dict[str, float]:
        """The figures of `fit` so far, under their logged names without `energy/`."""
        return figures(self._run, needs_gpu=self._needs_gpu)

    @property
    def joules(self) -> float | None:
        """The energy of `fit` so far, or None if it could not be measured."""
        return self.totals.get("joules")

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.global_step == 0:  # a checkpoint's totals are loaded after this
            self._run, self._epoch = {}, {}
        self._gpus, self._failure = ranks.find_gpus(trainer, self.gpu_indices), None
        self._cpus = cpus = cpu_counters() if self.cpu and trainer.local_rank == 0 else {}
        counters = {name: cpus[name].fresh for name in ranks.first_users(trainer, cpus)}
        counters |= {f"gpu:{gpu.uuid}": gpu.joules for gpu in self._gpus.own}
        self._needs_gpu = self._gpus.problem is None or trainer.strategy.root_device.type != "cpu"
        has_cpus = all(ranks.gather(trainer, bool(cpus) or trainer.local_rank > 0))
        if not has_cpus:  # some hosts' CPUs would pass for all
            counters = {name: read for name, read in counters.items() if name not in cpus}
        if self._gpus.problem and (self._needs_gpu or not has_cpus):
            ranks.warn_once(trainer, ranks.without_gpu(self._gpus.problem))
        self._ledger = Ledger(counters) if has_cpus or self._gpus.problem is None else None

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if trainer.world_size == 1 and trainer.state.fn == "fit":  # other ranks may be gone
            self._update_totals(trainer)
        self._close()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sample_counters["train"] = SampleCounters(trainer.train_dataloader, combined=True)
        self._switch(trainer, "train")

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._count(batch)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._update_totals(trainer)
        epoch = {f"epoch_{name}": value for name, value in figures(self._epoch, needs_gpu=self._needs_gpu).items()}
        self._log(trainer, self.totals | epoch)
        self._epoch = {}

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._update_totals(trainer)
        self._epoch = {}
        self._log(trainer, self.totals)
        if (
            self._ledger is not None
            and self.joules is None
            and self._gpus.problem is None
            and INCOMPLETE not in self._run
        ):
            ranks.warn_once(trainer, "No energy is reported: the GPU's counter did not move during this run.")

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sample_counters["val"] = SampleCounters(trainer.val_dataloaders, combined=False)
        self._switch(trainer, "val")

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._count(batch, dataloader_idx)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._switch(trainer, "train")
        else:
            self._log_evaluation(trainer, "val")

    @override
    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sample_counters["test"] = SampleCounters(trainer.test_dataloaders, combined=False)
        self._switch(trainer, "test")

    @override
    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._count(batch, dataloader_idx)

    @override
    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_evaluation(trainer, "test")

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # `state_dict` has no trainer with which to add up the ranks.
        if self._ledger is not None and trainer.state.fn == "fit":
            self._update_totals(trainer)
            checkpoint["callbacks"][self.state_key] = self.state_dict()

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"format_version": STATE_VERSION, "run": dict(self._run), "epoch": dict(self._epoch)}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict, "checkpoint's EnergyMonitor state", version=STATE_VERSION)
        self._run, self._epoch = dict(state_dict["run"]), dict(state_dict["epoch"])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ledger": None, "_gpus": ranks.JobGpus(), "_cpus": {}}

    def _count(self, batch: Any, loader: int = 0) -> None:
        if self._ledger is not None and (counters := self._sample_counters.get(self._ledger.phase)):
            self._ledger.count(counters(batch, loader))

    def _switch(self, trainer: Trainer, phase: str | None) -> None:
        if self._ledger is None or self._failure:
            return
        ranks.synchronize(trainer.strategy.root_device)
        try:
            self._ledger.switch(phase)
        except DeviceError as error:
            self._failure = str(error)

    def _collect(self, trainer: Trainer) -> Totals:
        """What all ranks have spent since the last call."""
        if self._ledger is None:
            return {}
        self._switch(trainer, self._ledger.phase)
        reports = ranks.gather(trainer, [bool(self._failure), self._ledger.take()])
        if any(failed for failed, _ in reports):
            failure = ranks.first_problem(trainer, self._failure)
            ranks.warn_once(trainer, f"{failure} The run goes on, but its total energy is unknown.")
            self._close()
            self._run, self._epoch = {INCOMPLETE: 1.0}, {}
            return {}
        return over_ranks([spent for _, spent in reports])

    def _update_totals(self, trainer: Trainer) -> None:
        spent = self._collect(trainer)
        self._run, self._epoch = added(self._run, spent), added(self._epoch, spent)

    def _log_evaluation(self, trainer: Trainer, phase: str) -> None:
        """`validate` and `test` get figures of their own, and leave those of `fit` as they are."""
        found = figures(self._collect(trainer), needs_gpu=self._needs_gpu)
        call = "validate" if phase == "val" else phase
        own = {name: value for name, value in found.items() if name.startswith(phase)}
        self._log(trainer, {name.replace(phase, call, 1): value for name, value in own.items()})

    def _log(self, trainer: Trainer, named: dict[str, float]) -> None:
        ranks.log(trainer, {f"energy/{name}": value for name, value in named.items()})

    def _close(self) -> None:
        self._gpus.close()
        for counter in self._cpus.values():
            counter.close()
        self._ledger, self._gpus, self._cpus = None, ranks.JobGpus(), {}
