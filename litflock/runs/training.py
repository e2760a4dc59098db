"""One training run, in this process or as one rank of a job."""

import contextlib
import platform
from collections.abc import Sequence
from datetime import timedelta
from importlib import metadata
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer, seed_everything

from litflock import __version__, catalog
from litflock.common.errors import UsageError
from litflock.common.formats import write_json
from litflock.config.secrets import refuse_hidden
from litflock.launching.group import device_of_rank, entered_by_first_rank, from_every_rank, join_job
from litflock.launching.lightning import choose_accelerator, fit, quiet_lightning
from litflock.launching.signals import ended_by_signals
from litflock.launching.world import current_world
from litflock.outputs.folder import claimed
from litflock.outputs.terminal import new_console, quoted, warn
from litflock.outputs.tracking import Tracker
from litflock.runs import defaults, gossip, resuming
from litflock.runs import trainer as trainers
from litflock.runs.burst import BurstFeature
from litflock.runs.checkpointing import RunCheckpoint, saved_run
from litflock.runs.config import RunConfig
from litflock.runs.console import TrainingProgress, closing_table
from litflock.runs.costs import with_costs
from litflock.runs.csv_logger import ResumableCSVLogger
from litflock.runs.data import class_names, load, own_node_count
from litflock.runs.energy import EnergyFeature
from litflock.runs.folder import RESULTS_VERSION, RunFolder, files_to_keep, public_results
from litflock.runs.history import History
from litflock.runs.latency import LatencyFeature
from litflock.runs.ordering import SeedEachStep, in_global_order
from litflock.runs.publishing import NodeCurves, publish
from litflock.runs.resuming import ResumeError
from litflock.runs.writer import Writer

_START_UP_SECONDS = 1800
_NULL_UNLESS_KNOWN = (
    *("node_accuracy", "node_accuracy_final", "node_names", "absences", "consensus_accuracy", "class_accuracy"),
    *("bytes_sent", "bytes_sent_final", "bytes_sent_by_server", "energy_joules", "graph", "partition"),
)
_PACKAGES = ("torchvision", "lightning", "torchmetrics", "numpy", "wandb", "zeus")


def run(config: RunConfig, callbacks: Sequence[Callback] = ()) -> dict[str, Any]:
    """Train in this process, and return what results.json holds.

    Under torchrun or srun this process is one rank, and every rank must make the call. A process group that exists is
    used and left standing. No process is started.
    """
    with ended_by_signals(), quiet_lightning():
        config = _joined(config.checked())
        keep = files_to_keep(config.job, may_continue=config.may_continue)
        with entered_by_first_rank(claimed(config.job.folder, keep)):
            return _Training(config, callbacks).carry_out()


def _joined(config: RunConfig) -> RunConfig:
    """Meet the other ranks. Returns the settings with the accelerator and the processes that this host really has."""
    job, world = config.job, current_world()
    config.check_processes(world.size)
    for message in config.unused():
        warn(message)
    if job.devices not in (1, world.local_size):
        warn(f"This run ignores --devices {job.devices}: it was started in {world.local_size} processes on this host.")
    accelerator = choose_accelerator(job.accelerator)
    # Gossip holds its own traffic to --timeout, so that a slow start-up does not count.
    seconds = max(job.timeout, _START_UP_SECONDS) if job.strategy == "gossip" else job.timeout
    join_job(device_of_rank(accelerator), timedelta(seconds=seconds), with_group=not config.outlives_hosts)
    if job.strategy != "gossip" and len(set(from_every_rank(world.local_size))) > 1:
        raise UsageError(
            f"--strategy {job.strategy} needs equal hosts. Give all the same --nproc-per-node or --ntasks-per-node."
        )
    return config.replace(accelerator=accelerator, devices=world.local_size)


class _Training:
    """A run whose folder is claimed. Its `config` gains the final values as they become known."""

    def __init__(self, config: RunConfig, callbacks: Sequence[Callback]) -> None:
        self.config, self.world, self.folder = config, current_world(), RunFolder(config.job.folder)
        self.console = new_console(quiet=config.job.quiet or self.world.rank > 0)
        self.extra_callbacks = callbacks
        self.writer = Writer(self._begin, may_change=config.is_one_of_several_jobs)
        refuse_hidden(config.settings())
        self.trainer_arguments = trainers.trainer_arguments(config.job.trainer)
        self.saved = saved_run(self.folder) if config.may_continue else None
        self.resumed_at_step = self.saved.step if self.saved else None
        self.start = self.saved.position if self.saved else (0, 0)
        self.data, self.module = self._build_data_and_module()
        self.history = History(gossip.nodes_at_a_time(self.config, self.world.size))
        self.strategy = trainers.build_strategy(self.config, self.world)
        self.settings = self.config.settings()
        self.fixed_settings = resuming.fixed_settings(self.settings, self.world.size)
        self.features: list[EnergyFeature | LatencyFeature | BurstFeature] = [
            EnergyFeature(config.energy, config.power, config.job),
            LatencyFeature(config.profiling, config.job),
            BurstFeature(config.burst, config.harvest, config.job),
        ]

    def carry_out(self) -> dict[str, Any]:
        if self.config.may_continue and (finished := self._agree_on_resume()):
            self.console.quiet &= self.config.job.quiet or not self.config.is_one_of_several_jobs
            more = "Raise --epochs" if self.config.job.resume else "Pass --resume and raise --epochs"
            self.console.print(f"The run in {self.folder.path} is finished already. {more} to go on.")
            return finished
        with Tracker(self.settings, "train", resume=self.saved is not None) as tracker:
            trainer = self._build_trainer(tracker)
            fit(trainer, self.module, self.data, self.folder.checkpoint if self.saved else None)
            results = public_results(with_costs(self._results(trainer, tracker), self.config.costs))
            self.writer.write(trainer, lambda: write_json(self.folder.results, results, version=RESULTS_VERSION))
            self.console.quiet = self.config.job.quiet or not trainer.is_global_zero
            if self.world.size > 1:
                trainer.strategy.barrier()
            publish(tracker, results)
        if self.config.costs.server_bandwidth_mbps and not results["bytes_sent_by_server"]:
            warn("This command ignores --server_bandwidth_mbps, as the run had no server.")
        self.console.print(closing_table(results))
        self.console.print(
            f"Results are in {self.folder.results}. Show them with: litflock report {quoted(self.folder.path)}"
        )
        return {"format_version": RESULTS_VERSION, **results}

    def _build_data_and_module(self) -> tuple[LightningDataModule, LightningModule]:
        config = self.config
        job, source = config.job, config.data
        if job.strategy != "gossip":  # So a gossip recipe with `--strategy single` is its baseline on the pooled data.
            config = config.replace(**{name: None for name in config.gossip_choices() if config.why_unused(name)})
        else:
            config = config.with_defaults(**resuming.stored_choices(self.saved.fixed_settings if self.saved else {}))
            refuse_hidden(config.settings())
        config = defaults.with_run_defaults(config)
        seed_everything(job.seed, verbose=False)
        data = catalog.build_data(
            source.dataset, source.data_dir, config.loader.batch_size, config.loader.workers, source.val_split, job.seed
        )
        load(data, shared_host=self.world.local_size > 1)
        shape = (
            catalog.shape_of(data) if catalog.needs_shape(config.network.arch) else catalog.DataShape(None, None, None)
        )
        config = defaults.with_module_defaults(
            config.with_defaults(batch_size=getattr(data, "batch_size", None)), shape
        )
        if job.strategy == "gossip":
            data, config = gossip.split_among_nodes(config, data, self.world.size)
        else:
            if config.is_pooled_baseline:
                config = config.with_defaults(nodes=own_node_count(data))
                if config.split.nodes is None:
                    raise UsageError("--algorithm pooled trains at the global batch of all nodes. Pass --nodes.")
            shuffled, order = data.train_dataloader, (self.world, job.seed, self.start, config.split.nodes)
            data.train_dataloader = lambda: in_global_order(shuffled(), *order)  # type: ignore[method-assign]
        self.config = config
        seed_everything(job.seed, verbose=False)
        return data, defaults.module_for(config, shape)

    def _agree_on_resume(self) -> dict[str, Any] | None:
        """All ranks refuse, or go on, or return the results of a run that has finished."""
        finished, refusal = None, None
        try:
            finished = self._check_resume()
        except ResumeError as error:
            refusal = error
        steps, ends, refusals = zip(
            *from_every_rank((self.resumed_at_step, bool(finished), bool(refusal))), strict=True
        )
        if any(refusals):
            raise refusal or ResumeError(f"Rank {refusals.index(True)} cannot resume the run, and says why.")
        # Gossip hands the checkpoint to the hosts that lack it.
        if self.config.job.strategy != "gossip" and len(set(zip(steps, ends, strict=True))) > 1:
            raise ResumeError(
                f"The hosts do not all see the same {self.folder.checkpoint}. "
                "Put --out where all can read it, or copy the folder to each."
            )
        return (finished or {"format_version": RESULTS_VERSION}) if ends[0] else None

    def _check_resume(self) -> dict[str, Any] | None:
        """Refuse a resume that would not continue the same run. Returns the results of one that has finished."""
        length, schedule = resuming.planned_length(self.settings), self.config.optimization.schedule
        earlier = self.folder.read_results() if self.folder.results.exists() else None
        stored = self.saved.fixed_settings if self.saved else {}
        if earlier and not stored:
            stored = resuming.fixed_settings(earlier["config"], earlier["processes"])
        used = {name: value for name, value in self.fixed_settings.items() if not self.config.why_unused(name)}
        resuming.refuse_changes(stored, used, self.folder.path, self.world.size)
        if earlier and resuming.planned_length(earlier["config"]) == length:
            return earlier
        if self.saved is None:
            if earlier:
                raise ResumeError(f"{self.folder.path} holds a finished run but no checkpoint. Choose another --out.")
            if self.config.job.resume:
                self.console.print(f"There is no checkpoint in {self.folder.path} yet, so the run starts afresh.")
            return None
        if length != self.saved.planned_length and not self.config.job.resume:
            raise ResumeError(f"The run in {self.folder.path} has another length. Pass --resume to change that.")
        epochs_begun, max_steps = self.start[0] + (self.start[1] > 0), self.trainer_arguments.get("max_steps", -1)
        if (self.config.job.epochs or epochs_begun) < epochs_begun or 0 <= max_steps < self.saved.step:
            raise ResumeError(
                f"The run in {self.folder.path} has reached epoch {epochs_begun}, step {self.saved.step}. "
                "A resumed run cannot be shorter than that."
            )
        if length != self.saved.planned_length and schedule in ("steps", "cosine"):
            warn(f"The run's length has changed, so from here the {schedule} schedule follows it.")
        self.console.print(f"Resuming at step {self.saved.step}.")
        return None

    def _build_trainer(self, tracker: Tracker) -> Trainer:
        job, history = self.config.job, self.history
        about = {"fixed_settings": self.fixed_settings, "planned_length": resuming.planned_length(self.settings)}
        self._own_callbacks = [
            self.writer,
            *(callback for feature in self.features for callback in feature.callbacks),
            *self.extra_callbacks,
            *([] if job.strategy == "gossip" else [SeedEachStep(job.seed, self.start)]),
            *(history, TrainingProgress(self.console, self.config, history), NodeCurves(history, tracker)),
            RunCheckpoint(job, history, tracker, about),
        ]
        loggers = [
            ResumableCSVLogger(self.folder.metrics, self.resumed_at_step, self.writer),
            *tracker.loggers,
        ]
        arguments = self.trainer_arguments
        return trainers.build_trainer(job, self.world, self.strategy, arguments, self._own_callbacks, loggers)

    def _begin(self, is_first_step: bool) -> None:
        self.folder.begin(self.settings, fresh=self.saved is None and is_first_step)

    def _results(self, trainer: Trainer, tracker: Tracker) -> dict[str, Any]:
        found = {**dict.fromkeys(_NULL_UNLESS_KNOWN), **self.history.latest}
        for feature in self.features:
            found |= feature.results(trainer, tracker)
        if self.config.job.strategy == "gossip":
            # What follows is no part of training: it must not reach the curves, the profiles or the energy.
            trainer.loggers = []
            trainer.callbacks = [one for one in trainer.callbacks if one not in self._own_callbacks]  # type: ignore[attr-defined]
            found |= gossip.results(self.config, trainer, self.module, self.data, self.history)
            self.config = self.config.with_defaults(scaling=found["algorithm_settings"].get("scaling"))
        by_class = found["class_accuracy"]
        return {
            "config": self.config.settings(),
            "versions": _versions(),
            "processes": self.world.size,
            "parameters": sum(parameter.numel() for parameter in self.module.parameters()),
            "steps": trainer.global_step,
            "resumed_at_step": None if self.writer.has_rejoined else self.resumed_at_step,
            "epoch_seconds": [record["seconds"] for record in self.history.epochs],
            "phase_seconds": self.history.seconds,
            "classes": class_names(self.data, len(by_class[0])) if by_class else None,
            **found,
            "history": self.history.epochs,
        }


def _versions() -> dict[str, str]:
    versions = {"litflock": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
