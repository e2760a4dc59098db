"""Whose hooks may read weights or gradients. Without such a reader, a rank needs only those of its own stages."""

from lightning.pytorch import Callback, LightningModule, Trainer, callbacks

from litflock.common.lightning import is_instance, overrides

_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")
_STEP_HOOKS = ("on_train_batch_start", "on_train_batch_end", "on_before_zero_grad", "on_before_optimizer_step")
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
    return _readers(trainer, "reads_weights", _STEP_HOOKS, "optimizer_step")


def gradient_readers(trainer: Trainer) -> list[str]:
    """Those that have a hook between the backward pass and the update, where they may clip in a way of their own."""
    return _readers(trainer, "reads_gradients", _GRADIENT_HOOKS, "optimizer_step", "configure_gradient_clipping")


def _readers(trainer: Trainer, switch: str, hooks: tuple[str, ...], *module_hooks: str) -> list[str]:
    module = trainer.lightning_module
    readers: list[object] = [module] if overrides(module, LightningModule, *hooks, *module_hooks) else []
    readers += [
        callback
        for callback in trainer.callbacks  # type: ignore[attr-defined]
        if overrides(callback, Callback, *hooks) and not _keeps_books(callback)
    ]
    return [type(reader).__name__ for reader in readers if getattr(reader, switch, True)]


def _keeps_books(callback: Callback) -> bool:
    return type(callback).__module__.startswith("litflock.") or any(
        is_instance(callback, kind) for kind in _BOOKKEEPERS
    )
