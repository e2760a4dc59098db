"""The moment between a step's hooks and its row in the logs, for which Lightning has no public hook."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer


def after_the_modules_hook(trainer: Trainer, then: Callable[[], None]) -> None:
    """From a callback's `on_train_batch_end`, put `then` off until the module's hook of that name has run too."""
    connector: Any = trainer._logger_connector

    def once() -> None:
        del connector.on_batch_end
        then()
        connector.on_batch_end()

    connector.on_batch_end = once


def row_to_be_logged(trainer: Trainer, *, at_epoch_end: bool) -> dict[str, Any] | None:
    """What Lightning gives the loggers after the hooks at the end of this batch or epoch. Every rank calls it."""
    connector = trainer._logger_connector
    if not (at_epoch_end or connector.should_update_logs) or not (metrics := connector.metrics["log"]):
        return None
    step = trainer.fit_loop.epoch_loop._batches_that_stepped - at_epoch_end
    return {"step": step, **metrics, "epoch": trainer.current_epoch}
