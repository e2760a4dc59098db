"""What `on_train_end` sees: the average model, in the module's own memory, as after `fit`."""

import functools
from contextlib import ExitStack

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from litflock.common.lightning import PortableCallback
from litflock.strategies.gossip.adapter.internals import replaced
from litflock.strategies.gossip.adapter.training import Fit


def show_average_at_the_end(fit: Fit, stack: ExitStack) -> None:
    """Callbacks come before the final rounds, since one may write a last checkpoint. The module comes after them."""
    module, callbacks = fit.run.trainer.lightning_module, fit.run.trainer.callbacks  # type: ignore[attr-defined]
    hook = module.on_train_end

    @functools.wraps(hook)
    def after_final_rounds() -> None:
        fit.run_final_rounds()
        hook()

    stack.enter_context(replaced(module, "on_train_end", after_final_rounds))
    callbacks.insert(0, first := _EndOfTraining(fit))
    stack.callback(callbacks.remove, first)


class _EndOfTraining(PortableCallback):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit.end_training()
        run = self._fit.run
        run.update_average_attributes()
        run.nodes.attributes.rest_on(run.nodes.count)
