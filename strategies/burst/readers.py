"""Who may read the weights between two steps. Without such a reader, a rank needs only its own stages' weights."""

from lightning.pytorch import Callback, LightningModule, Trainer, callbacks

from litflock.common.lightning import is_instance, overrides

_HOOKS = ("on_train_batch_start", "on_train_batch_end", "on_before_zero_grad", "on_before_optimizer_step")
_BOOKKEEPERS = (
    callbacks.Checkpoint,  # which rank 0 writes
    callbacks.DeviceStatsMonitor,
    callbacks.LearningRateMonitor,
    callbacks.ProgressBar,
    callbacks.ThroughputMonitor,
    callbacks.Timer,
)


def weight_readers(trainer: Trainer) -> list[str]:
    """The classes of the module and of the callbacks that have a hook in each step, such as a moving average's."""
    module = trainer.lightning_module
    readers: list[object] = [module] if overrides(module, LightningModule, *_HOOKS, "optimizer_step") else []
    readers += [
        callback
        for callback in trainer.callbacks  # type: ignore[attr-defined]
        if overrides(callback, Callback, *_HOOKS) and not _keeps_books(callback)
    ]
    return [type(reader).__name__ for reader in readers if getattr(reader, "reads_weights", True)]


def _keeps_books(callback: Callback) -> bool:
    return type(callback).__module__.startswith("litflock.") or any(
        is_instance(callback, kind) for kind in _BOOKKEEPERS
    )
