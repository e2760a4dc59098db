"""The hooks of a callback that runs once per process see the average model, and change it for every node."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import BaseFinetuning, ModelPruning, StochasticWeightAveraging

from litflock.common.lightning import is_instance, overrides
from litflock.strategies.gossip.adapter.internals import replaced
from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.adapter.step_internals import is_lightnings

#: Here the first node's attributes are on show, since the average model takes no training steps.
_WITHIN_TRAINING = ("on_train_batch_start", "on_before_zero_grad", "on_train_batch_end")
_PHASES = ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")
_ELSEWHERE = (
    *("on_train_epoch_start", "on_train_epoch_end"),
    *(f"on_{stage}_{phase}" for stage in ("validation", "test") for phase in _PHASES),
)
_READ_THE_MODEL = (StochasticWeightAveraging, ModelPruning, BaseFinetuning)


def show_the_model_to(callback: Callback, run: Run, stack: ExitStack) -> None:
    """Until `stack` closes. Most of Lightning's callbacks, and all of litflock's, never look."""
    for name in (*_WITHIN_TRAINING, *_ELSEWHERE):
        if overrides(callback, Callback, name) and may_read_the_model(callback, hook := getattr(callback, name)):
            stack.enter_context(replaced(callback, name, _with_the_model(run, name, hook)))


def save_the_averages_attributes(owner: Any, base: type, run: Run, stack: ExitStack) -> None:
    """Until `stack` closes, what the module's or a callback's hook adds to a checkpoint is the average model's."""
    if overrides(owner, base, name := "on_save_checkpoint") and may_read_the_model(owner, hook := getattr(owner, name)):

        @functools.wraps(hook)
        def seeing_the_average(*args: Any, **kwargs: Any) -> Any:
            with run.saving_the_average():
                return hook(*args, **kwargs)

        stack.enter_context(replaced(owner, name, seeing_the_average))


def may_read_the_model(callback: object, hook: Any) -> bool:
    if is_lightnings(hook):
        return any(is_instance(callback, kind) for kind in _READ_THE_MODEL)
    return not str(getattr(hook, "__module__", "")).startswith("litflock.")


def _with_the_model(run: Run, name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
    nodes, with_attributes = run.nodes, name in _ELSEWHERE

    @functools.wraps(hook)
    def seeing_the_model(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if with_attributes:
                run.update_average_attributes()
            stack.enter_context(nodes.showing_model(with_attributes))
            if name == "on_train_batch_end" and run.trainer.lightning_module.automatic_optimization:
                stack.enter_context(nodes.showing_gradient())
            return hook(*args, **kwargs)

    return seeing_the_model
