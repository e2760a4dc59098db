"""The module's batch and epoch hooks, run once per node."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from itertools import filterfalse
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torchmetrics import Metric
from typing_extensions import override

from litflock.common.batches import NodeBatches
from litflock.common.lightning import PortableCallback, overrides
from litflock.strategies.gossip.adapter import step_internals
from litflock.strategies.gossip.adapter.batch_edits import (
    CallbackBatchHook,
    Hook,
    SharedBatch,
    may_answer,
    takes_all_batches,
)
from litflock.strategies.gossip.adapter.internals import replaced
from litflock.strategies.gossip.adapter.learner import clip_personal_layers_apart
from litflock.strategies.gossip.adapter.once import save_the_averages_attributes, show_the_model_to
from litflock.strategies.gossip.adapter.owners import runs_per_node
from litflock.strategies.gossip.adapter.plain_copies import keep_copies_plain
from litflock.strategies.gossip.adapter.privacy.install import install_privacy
from litflock.strategies.gossip.adapter.privacy.opacus_parts import is_private
from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.adapter.special_layers import make_gradients_dense, sparse_layers
from litflock.strategies.gossip.adapter.steps import in_turn_zero_grad_hooks
from litflock.strategies.gossip.adapter.trained import watch_optimizers
from litflock.strategies.gossip.adapter.training import Fit

_PHASES = ("epoch_start", "batch_start", "batch_end", "epoch_end")
_TRAINING = tuple(f"on_train_{phase}" for phase in _PHASES)
_EVALUATION = tuple(f"on_{stage}_{phase}" for stage in ("validation", "test") for phase in ("start", *_PHASES, "end"))
#: What `on_train_batch_start` returns to end the epoch.
_END_EPOCH = -1
_WITH_BATCH = tuple(name for name in (*_TRAINING, *_EVALUATION) if "_batch_" in name)


def install_hooks(run: Run, fit: Fit | None, stack: ExitStack) -> None:
    """Until `stack` closes, route hooks, `log` and metrics through the nodes."""
    trainer = run.trainer
    module, callbacks = trainer.lightning_module, trainer.callbacks  # type: ignore[attr-defined]
    for owner in (module, *callbacks):
        stack.enter_context(replaced(owner, "log", run.logs.log))
    stack.enter_context(
        replaced(trainer, "save_checkpoint", functools.partial(run.breaks.save_checkpoint, trainer.save_checkpoint))
    )
    metrics = [each for each in module.modules() if isinstance(each, Metric)]
    run.logs.consensus.take_over_syncing(metrics, may_pool=not is_private(trainer), stack=stack)
    keep_copies_plain(module, (module, *metrics, *sparse_layers(module), *callbacks), stack)
    if fit is not None:
        _prepare_steps(run, stack)

    afterwards = {
        "on_train_batch_end": run.logs.end_step,
        "on_train_epoch_end": run.logs.end_training_epoch,
        "on_validation_batch_end": run.logs.end_evaluation_step,
        "on_test_batch_end": run.logs.end_evaluation_step,
        "on_validation_epoch_end": run.logs.publish_epoch,
        "on_test_epoch_end": run.logs.publish_epoch,
    }
    for name in (*_TRAINING, *_EVALUATION):
        hook = getattr(module, name)
        if overrides(module, LightningModule, name):
            may_end_epoch = name == "on_train_batch_start" and may_answer(hook)
            hook = _per_node(run, name, hook, first_argument=0)
            hook = _ending_for_all(run, hook) if may_end_epoch else hook
        stack.enter_context(
            replaced(module, name, _followed_by(hook, afterwards[name]) if name in afterwards else hook)
        )
    for callback in filter(runs_per_node, callbacks):
        for name in (*_TRAINING, "on_train_end", *_EVALUATION):
            if overrides(callback, Callback, name):
                stack.enter_context(replaced(callback, name, _per_node(run, name, getattr(callback, name), 2)))
    for callback in filterfalse(runs_per_node, callbacks):
        show_the_model_to(callback, run, stack)
        save_the_averages_attributes(callback, Callback, run, stack)
        for name in _WITH_BATCH:
            if overrides(callback, Callback, name) and not takes_all_batches(callback, name):
                hook = getattr(callback, name)
                per_node = _per_node(run, name, hook, 2) if name.endswith("start") else None
                stack.enter_context(replaced(callback, name, CallbackBatchHook(run, callback, hook, per_node)))

    ours = [_EvaluationEvents(run)] if fit is None else [_TrainingEvents(fit), *install_privacy(fit, stack)]
    callbacks[:0] = ours
    for callback in ours:
        stack.callback(callbacks.remove, callback)


def _prepare_steps(run: Run, stack: ExitStack) -> None:
    trainer, nodes = run.trainer, run.nodes
    step_internals.skip_own_backward(trainer, stack)
    make_gradients_dense(trainer, stack)
    watch_optimizers(run, stack)
    clip_personal_layers_apart(run, stack)
    save_the_averages_attributes(trainer.lightning_module, LightningModule, run, stack)
    # These hooks are called twice: between each node's step and its backward pass, and by Lightning after them all.
    in_turn = in_turn_zero_grad_hooks(trainer, nodes)
    for owner, name in in_turn:
        stack.enter_context(replaced(owner, name, _only_if(lambda: nodes.active is not None, getattr(owner, name))))
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if overrides(callback, Callback, name := "on_before_zero_grad") and (callback, name) not in in_turn:
            stack.enter_context(
                replaced(callback, name, _only_if(lambda: nodes.active is None, getattr(callback, name)))
            )


def _only_if(is_due: Callable[[], bool], hook: Hook) -> Hook:
    @functools.wraps(hook)
    def when_due(*args: Any, **kwargs: Any) -> Any:
        return hook(*args, **kwargs) if is_due() else None

    return when_due


class _EvaluationEvents(PortableCallback):
    """Goes first, so that the user's callbacks find the logged values and the run's position up to date."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run.begin_evaluation()

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: Any = None
    ) -> None:
        # Lightning passes the number only where there are several loaders.
        self._run.begin_evaluation_batch(batch, dataloader_idx)

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run.logs.loader = None
        self._run.logs.publish_evaluation_steps()
        self._run.logs.publish_epoch()

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end


class _TrainingEvents(_EvaluationEvents):
    def __init__(self, fit: Fit) -> None:
        super().__init__(fit.run)
        self._fit = fit

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit.monitor.was_validated = not trainer.sanity_checking

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        position = self._run.position
        position.epoch += batch_idx == 0
        position.batch, position.epoch_is_over = batch_idx, False

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._fit.round.end_batch(batch_idx)
        self._run.logs.show_step()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # After max_steps, a resumed Trainer goes on in the same epoch.
        self._run.position.epoch_is_over = trainer.is_last_batch or trainer.global_step != trainer.max_steps
        self._fit.monitor.end_epoch()


def _per_node(run: Run, name: str, hook: Hook, first_argument: int) -> Hook:
    evaluates, nodes = name in _EVALUATION, run.nodes
    steps_by_hand = name in _TRAINING and not run.trainer.lightning_module.automatic_optimization
    shows_gradient = name == "on_train_batch_end" and not steps_by_hand

    @functools.wraps(hook)
    def for_each_node(*args: Any, **kwargs: Any) -> Any:
        if not evaluates:
            nodes.invalidate_average()
        slots = range(nodes.count + evaluates)
        if name in _WITH_BATCH:
            return with_batches(slots, args, kwargs)
        run.logs.batch = None

        def turn(_: int) -> None:
            hook(*args, **kwargs)
            if len(slots) > 1:
                nodes.refuse_restructuring()

        with run.breaks.allowed():
            nodes.each(turn, name, slots=slots, with_grads=steps_by_hand)
        return None

    def with_batches(slots: range, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_end = name.endswith("batch_end")
        at = first_argument + is_end
        batch = run.edited_batch if evaluates and run.edited_batch is not None else args[at]
        batches = batch.batches if isinstance(batch, NodeBatches) else [batch] * len(slots)
        lender = None if is_end or isinstance(batch, NodeBatches) else SharedBatch(batch)

        def call(slot: int, own: Any) -> Any:
            run.logs.batch = own
            before = (*args[:first_argument], run.outputs[slot]) if is_end and run.outputs else args[:at]
            with nodes.showing_gradient() if shows_gradient else nullcontext():
                return hook(*before, own, *args[at + 1 :], **kwargs)

        def turn(slot: int) -> Any:
            return lender.lend(slot, functools.partial(call, slot)) if lender else call(slot, batches[slot])

        present = [slot for slot in slots if batches[slot] is not None or not evaluates or batch is None]
        with run.breaks.allowed():
            results = nodes.each(turn, name, slots=present, moment=args[at + 1 :], with_grads=steps_by_hand)
        if lender:
            run.edited_batch = lender.by_slot(len(slots))
        return _END_EPOCH if name == "on_train_batch_start" and _END_EPOCH in results else None

    return for_each_node


def _ending_for_all(run: Run, hook: Hook) -> Hook:
    """If one node ends its epoch, all do, since they step together."""

    @functools.wraps(hook)
    def agreeing(*args: Any, **kwargs: Any) -> int | None:
        ends = hook(*args, **kwargs) == _END_EPOCH
        return _END_EPOCH if any(run.channel.all_gather("control", ends)) else None

    return agreeing


def _followed_by(hook: Hook, then: Callable[[], None]) -> Hook:
    @functools.wraps(hook)
    def both(*args: Any, **kwargs: Any) -> None:
        hook(*args, **kwargs)
        then()

    return both
