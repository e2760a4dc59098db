"""The run's one checkpoint, and what a resume must know of it beforehand."""

from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from typing_extensions import override

from litflock.common.checkpoints import load_checkpoint
from litflock.common.formats import check_version
from litflock.config.secrets import without_secrets
from litflock.outputs.tracking import Tracker
from litflock.runs.csv_logger import ResumableCSVLogger
from litflock.runs.folder import RunFolder
from litflock.runs.history import History
from litflock.runs.logging_order import after_the_modules_hook, row_to_be_logged
from litflock.runs.parts import JobConfig
from litflock.strategies import DivergedError

CHECKPOINT_KEY = "litflock_train"
FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class SavedRun:
    step: int
    #: The epoch and batch that come next.
    position: tuple[int, int]
    fixed_settings: dict[str, Any]
    planned_length: tuple[Any, ...]


def saved_run(folder: RunFolder) -> SavedRun | None:
    if not folder.checkpoint.exists():
        return None
    checkpoint = load_checkpoint(folder.checkpoint)
    own = checkpoint.get(CHECKPOINT_KEY) if isinstance(checkpoint, dict) else None
    check_version(own, f"checkpoint {folder.checkpoint}", version=FORMAT_VERSION)
    assert own is not None
    return SavedRun(
        step=checkpoint["global_step"],
        position=(own["epoch"], own["batch"]),
        fixed_settings=without_secrets(own["fixed_settings"]),
        planned_length=tuple(own["planned_length"]),
    )


class RunCheckpoint(Checkpoint):
    """Replaces `last.ckpt` after each epoch, every `every` steps, and where the run stops inside an epoch.

    `about` is stored beside the run's position.
    """

    def __init__(self, job: JobConfig, history: History, tracker: Tracker, about: dict[str, Any]) -> None:
        self.folder, self.history, self.tracker, self.about = RunFolder(job.folder), history, tracker, about
        self.every, self.upload = job.checkpoint_every, job.wandb_checkpoints
        self.enabled = job.trainer.get("enable_checkpointing") is not False
        self._position = (0, 0)
        self._last_step = 0
        self._stopped_inside_epoch = False

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_step = trainer.global_step

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        has_stepped, self._last_step = trainer.global_step != self._last_step, trainer.global_step
        if trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches:
            self._stopped_inside_epoch = False
            return
        # Saved at the epoch's end instead, a run that was cut short would skip the rest of that epoch when resumed.
        self._stopped_inside_epoch = trainer.should_stop
        if has_stepped and (trainer.should_stop or (self.every and trainer.global_step % self.every == 0)):
            after_the_modules_hook(trainer, lambda: self._save(trainer, (trainer.current_epoch, batch_idx + 1)))

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._stopped_inside_epoch:
            self._save(trainer, (trainer.current_epoch + 1, 0))
        if self.upload and self.folder.checkpoint.exists():
            self.tracker.log_checkpoint(self.folder.checkpoint)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        epoch, batch = self._position
        checkpoint[CHECKPOINT_KEY] = {"format_version": FORMAT_VERSION, "epoch": epoch, "batch": batch, **self.about}

    def _save(self, trainer: Trainer, position: tuple[int, int]) -> None:
        if not self.enabled:
            return
        interrupted = self.history.enter_phase("checkpoints")
        _refuse_diverged(trainer)
        # A resume does not log this step again, so its rows must be on disk before the checkpoint is.
        due = row_to_be_logged(trainer, at_epoch_end=position[1] == 0)
        for logger in trainer.loggers:
            if isinstance(logger, ResumableCSVLogger):
                logger.flush(ahead=due)
        self._position = position
        trainer.save_checkpoint(self.folder.checkpoint, weights_only=False)
        self.history.enter_phase(interrupted)


def _refuse_diverged(trainer: Trainer) -> None:
    """Gossip watches its nodes itself."""
    if hasattr(trainer.strategy, "map_nodes"):
        return
    is_finite = all(bool(parameter.isfinite().all()) for parameter in trainer.lightning_module.parameters())
    if not trainer.strategy.reduce_boolean_decision(is_finite):
        raise DivergedError(
            f"Training diverged: the weights are not finite at step {trainer.global_step}, and were not saved. "
            "Lower --lr, or add --warmup 0.05."
        )
