"""Every use of a private part of Lightning or torchmetrics. Its tests fail when one of them changes."""

import math
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.imports import _IS_INTERACTIVE
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.connectors.logger_connector.fx_validator import _FxValidator
from torch import Tensor
from torch.optim import SGD, Optimizer
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_max, dim_zero_min, dim_zero_sum

from litflock.common.checkpoints import is_remote
from litflock.common.lightning import PortableProcessLauncher, PortableScriptLauncher
from litflock.strategies.gossip.adapter.privacy.spawned import spent_by, take_over_spending
from litflock.strategies.gossip.adapter.workers import run_worker
from litflock.strategies.gossip.site.attributes.copies import contents
from litflock.strategies.gossip.site.attributes.sharing import is_marked, shared
from litflock.strategies.gossip.site.attributes.tables import COPY_KEYS

HPARAMS_KEY = "_hparams"
#: The attributes of a LightningModule that are Lightning's, and the methods that we may replace on it.
MODULE_KEYS = frozenset(
    {*vars(LightningModule()), *dir(LightningModule), HPARAMS_KEY, "_hparams_initial", "_hparams_name", *COPY_KEYS}
)
#: The same for an optimizer, whose `state` is kept per node apart from its attributes.
OPTIMIZER_KEYS = frozenset({*vars(SGD([torch.zeros(1)])), *dir(Optimizer), "_opt_called", "pre_step", "train", "eval"})
_MISSING = object()
#: By the owner's id, each name that `replaced` has set on it, with what was there before.
_replacements: dict[int, list[tuple[str, Any]]] = {}


@contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    """Set an attribute on one object for a while."""
    before = vars(owner).get(name, _MISSING)
    vars(owner)[name] = value
    replacements, entry = _replacements.setdefault(id(owner), []), (name, before)
    replacements.append(entry)
    try:
        yield
    finally:
        _put_back(vars(owner), name, before)
        replacements[:] = [each for each in replacements if each is not entry]
        if not replacements:
            del _replacements[id(owner)]


def original_attributes(owner: object) -> dict[str, Any]:
    """A copy of the object's `__dict__`, without what `replaced` has set."""
    attributes = dict(vars(owner))
    for name, before in reversed(_replacements.get(id(owner), ())):
        _put_back(attributes, name, before)
    return attributes


def _put_back(attributes: dict[str, Any], name: str, value: Any) -> None:
    if value is _MISSING:
        attributes.pop(name, None)
    else:
        attributes[name] = value


def disable_data_parallelism(trainer: Trainer, stack: ExitStack) -> bool:
    """Until `stack` closes, turn off the parts of Lightning that assume data parallelism.

    Returns whether the user had set `use_distributed_sampler=False`.
    """
    signals, samples_by_hand = trainer._signal_connector, not trainer._accelerator_connector.use_distributed_sampler

    def on_sigterm(number: int, _frame: object) -> None:
        if not signals.received_sigterm and trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(number)
        signals.received_sigterm = True

    stack.enter_context(replaced(trainer._accelerator_connector, "use_distributed_sampler", False))
    # Lightning broadcasts a SIGTERM flag before every batch, and again from inside its signal handler.
    stack.enter_context(replaced(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None))
    stack.enter_context(replaced(signals, "_sigterm_notifier_fn", on_sigterm))
    if trainer.world_size > 1 and trainer._val_check_time_interval is not None:  # type: ignore[attr-defined]
        # Each rank would validate by its own clock. Rank 0's decides, as it does for `max_time`.
        loop, is_due = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop._should_check_val_fx
        stack.enter_context(
            replaced(loop, "_should_check_val_fx", lambda data: trainer.strategy.broadcast(is_due(data)))
        )
    return samples_by_hand


def split_predictions(trainer: Trainer, is_common: Callable[[Any], bool], stack: ExitStack) -> None:
    """Until `stack` closes, each process predicts its share of a loader that all have in common, as under DDP."""
    connector = trainer._data_connector
    is_splittable = connector._requires_distributed_sampler

    def is_split(loader: Any) -> bool:
        with replaced(trainer._accelerator_connector, "use_distributed_sampler", True):
            return is_splittable(loader) and is_common(loader)

    stack.enter_context(replaced(connector, "_requires_distributed_sampler", is_split))


def validates_by_time(trainer: Trainer) -> bool:
    return trainer._val_check_time_interval is not None  # type: ignore[attr-defined]


def after_each_epoch(trainer: Trainer, call: Callable[[], None], stack: ExitStack) -> None:
    """Until `stack` closes, `call` follows all hooks at the end of a training epoch, even those that stop the run."""
    end_epoch = trainer.fit_loop.on_advance_end

    def end_and_call() -> None:
        end_epoch()
        call()

    stack.enter_context(replaced(trainer.fit_loop, "on_advance_end", end_and_call))


def abandon_fit(trainer: Trainer) -> None:
    """After an error, leave the Trainer as `fit` sets it up at its start, with no word to callbacks or loggers."""
    trainer.state.status = type(trainer.state.status).INTERRUPTED
    trainer._teardown()
    trainer.fit_loop.epoch_loop.val_loop.teardown()
    for results in trainer.fit_loop.epoch_loop._results, trainer.fit_loop.epoch_loop.val_loop._results:
        results.clear()
    if trainer.validating:
        trainer.fit_loop.epoch_loop.val_loop._on_evaluation_model_train()
    trainer.state.status, trainer.training, trainer.should_stop = type(trainer.state.status).RUNNING, True, False


def is_read_by_trainer() -> bool:
    """Called first thing in a loader's `__iter__`: whether Lightning is the one that iterates, and not a hook."""
    return sys._getframe(2).f_globals.get("__name__", "").endswith("utilities.combined_loader")


def prepare_resume(trainer: Trainer, checkpoint: Mapping[str, Any], epoch_is_over: bool, stack: ExitStack) -> None:
    """Before Lightning reads its loops' state, keep it from losing or repeating a part of an epoch."""
    if epoch_is_over:
        # Where max_steps is set, it would re-enter the finished epoch and count it twice.
        stack.enter_context(replaced(trainer.fit_loop, "_iteration_based_training", lambda: False))
    loops = checkpoint["loops"]["fit_loop"]
    batches = loops["epoch_loop.batch_progress"]
    if batches["is_last_batch"] and batches["total"]["completed"] < batches["total"]["ready"]:
        # After an epoch's last step it would skip the epoch's end, and write checkpoints that resume wrongly.
        # So call that step complete, and its validation just begun.
        for counts in (batches["total"], batches["current"]):
            counts["completed"] = counts["ready"]
        validation = loops["epoch_loop.val_loop.batch_progress"]
        validation["total"]["ready"] = validation["total"]["started"] = validation["total"]["completed"] + 1
        validation["current"] = dict.fromkeys(validation["current"], 0)
        every = trainer.check_val_every_n_epoch
        validates = trainer.enable_validation and (every is None or (checkpoint["epoch"] + 1) % every == 0)
        loops["epoch_loop.state_dict"]["_batches_that_stepped"] += not validates


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """What `save_checkpoint` would hand to the strategy."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def resume_training_from(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """During the strategy's `setup`, have Lightning restore its loops, optimizers and schedulers from this."""
    trainer._checkpoint_connector._loaded_checkpoint = checkpoint


def skip_missing_checkpoint(trainer: Trainer, on_missing: Callable[[Any], None], stack: ExitStack) -> None:
    """Until `stack` closes, a `ckpt_path` with no file behind it loads nothing, since another host may have it."""
    connector = trainer._checkpoint_connector
    start = connector.resume_start

    def start_if_there(path: Any = None, weights_only: bool | None = None) -> None:
        if is_missing := bool(path) and not is_remote(path) and not Path(path).expanduser().exists():
            on_missing(path)
        start(None if is_missing else path, weights_only=weights_only)

    stack.enter_context(replaced(connector, "resume_start", start_if_there))


def is_called_by_lightning() -> bool:
    """Called first thing in a method of the strategy: whether Lightning has called that, and not a user's hook."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(("lightning.", "pytorch_lightning."))


def catch_up_plateau_schedulers(trainer: Trainer) -> None:
    """On a resume, Lightning drops the plateau update of the epoch in which the checkpoint was written."""
    loop = trainer.fit_loop
    if loop.resumed_on_epoch_end and loop.epoch_loop._num_ready_batches_reached():
        loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
    loop._restarting = False


def defer_before_transfer(
    trainer: Trainer, stack: ExitStack, defers: Callable[[Any], bool] | None = None
) -> Callable[..., Any]:
    """Keep `on_before_batch_transfer` away from some batches, by default those of training. Returns the hook."""
    module = trainer.lightning_module
    hook = module._on_before_batch_transfer

    def unless_deferred(batch: Any, dataloader_idx: int = 0) -> Any:
        return batch if (defers(batch) if defers else trainer.training) else hook(batch, dataloader_idx)

    stack.enter_context(replaced(module, "_on_before_batch_transfer", unless_deferred))
    return hook


def manual_step_rewinder(trainer: Trainer) -> Callable[[], None]:
    """Under manual optimization, the call that sets `global_step` and the toggled optimizer back to what they are."""
    module = trainer.lightning_module
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    state, toggled = progress.state_dict(), module._param_requires_grad_state

    def rewind() -> None:
        progress.load_state_dict(state)
        module._param_requires_grad_state = toggled

    return rewind


def check_step_output(trainer: Trainer, output: Any) -> None:
    """Raises Lightning's own error for what a `training_step` may not return."""
    loop = trainer.fit_loop.epoch_loop
    optimization = (
        loop.automatic_optimization if trainer.lightning_module.automatic_optimization else loop.manual_optimization
    )
    optimization.output_result_cls.from_training_step_output(output)


def total_steps(trainer: Trainer) -> int | None:
    # Loading the data first keeps Lightning from announcing that it does so for an estimate.
    trainer.fit_loop.setup_data()
    steps = trainer.estimated_stepping_batches
    return int(steps) if 0 < steps < math.inf else None


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate()


def is_logging_step(trainer: Trainer) -> bool:
    """As Lightning decides it, but from counters alone, so that all ranks agree."""
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    stepped = trainer.fit_loop.epoch_loop._batches_that_stepped + 1
    is_last = trainer.should_stop and trainer.world_size == 1
    is_due = trainer.fast_dev_run or (every and (stepped % every == 0 or is_last))  # type: ignore[attr-defined]
    return bool(is_due) and not is_accumulating(trainer)


def running_hook(module: LightningModule) -> str | None:
    return module._current_fx_name


def log_rehearser(trainer: Trainer, log: Callable[..., None]) -> Callable[..., bool]:
    """Puts a call of `log` to Lightning, for its errors and warnings alone. That returns whether it would be kept."""
    scratch: dict[Any, Any] = {}

    def rehearse(loader: int | None, *args: Any, **kwargs: Any) -> bool:
        if (results := trainer._results) is None or trainer.barebones:
            log(*args, **kwargs)
            return False
        aside = scratch.setdefault(trainer.state.stage, type(results)(results.training))
        aside.dataloader_idx = loader
        with replaced(results, "log", aside.log), torch.no_grad():
            log(*args, **kwargs)
        return True

    return rehearse


def logging_levels(module: LightningModule, on_step: bool | None, on_epoch: bool | None) -> tuple[bool, bool]:
    """`on_step` and `on_epoch` with the defaults of the running hook. Raises where that hook may not log."""
    return _FxValidator.check_logging_and_get_default_levels(str(module._current_fx_name), on_step, on_epoch)


def send_to_loggers(trainer: Trainer, values: dict[str, Tensor], *, epoch_is_over: bool = False) -> None:
    """Log training figures at the step that Lightning would."""
    loop = trainer.fit_loop.epoch_loop
    with replaced(loop, "_batches_that_stepped", loop._batches_that_stepped - epoch_is_over):
        trainer._logger_connector.log_metrics(values)


def send_batch_to_loggers(trainer: Trainer, values: dict[str, Tensor], step: int) -> None:
    trainer._logger_connector.log_metrics(values, step)


def add_evaluation_results(trainer: Trainer, loader: int | None, values: Mapping[str, Tensor]) -> None:
    """Add to what the running evaluation logs and returns, for one of its loaders or for all."""
    loop = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer._evaluation_loop
    for index, results in enumerate(loop._logged_outputs):
        if loader in (None, index):
            results.update(values)


def batch_value(metric: Metric) -> Any:
    """What the metric's latest call returned."""
    return metric._forward_cache


def has_only_sums(metric: Metric) -> bool:
    """Whether each of its states is one tensor, which adds up or takes an extreme over the processes."""
    reductions = (dim_zero_sum, dim_zero_max, dim_zero_min)
    return all(
        isinstance(metric._defaults[name], Tensor) and each in reductions for name, each in metric._reductions.items()
    )


def trainer_class_for(module: LightningModule) -> type[Trainer]:
    """The Trainer of the package that the module's class comes from."""
    base = next(each for each in type(module).__mro__ if each.__module__.endswith(".core.module"))
    return sys.modules[base.__module__.removesuffix(".core.module")].Trainer


def is_interactive() -> bool:
    return _IS_INTERACTIVE


def launcher_for(strategy: Any, start_method: str) -> Any:
    if start_method == "popen":
        return PortableScriptLauncher(strategy.cluster_environment, strategy.num_processes, strategy.num_nodes)
    return _ReturningLauncher(strategy, start_method)  # type: ignore[arg-type]


class _ReturningLauncher(PortableProcessLauncher):
    """Brings the strategy's `outcome` back from the spawned processes. A file, since the pipe would fill up."""

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        function = function if trainer is None else partial(run_worker, trainer, function)
        return super().launch(function, *args, trainer=trainer, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # Pickled along with the module, so that the marks of `shared` find their objects again in a spawned process.
        module = self._strategy.lightning_module
        callbacks = getattr(getattr(module, "_trainer", None), "callbacks", ())
        roots = [module, *map(vars, callbacks)]
        marked = [thing for thing, _ in contents(roots, lambda _: False) if is_marked(thing)]
        return {**super().__getstate__(), "marked": marked}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for thing in state.pop("marked"):
            shared(thing)
        vars(self).update(state)

    def get_extra_results(self, trainer: Trainer) -> dict[str, Any]:
        with tempfile.NamedTemporaryFile(suffix=".pt", delete=False) as file:
            torch.save(vars(trainer.strategy.outcome), file)  # type: ignore[attr-defined]
        spent = spent_by(trainer.lightning_module)
        return {**super().get_extra_results(trainer), "outcome": file.name, "privacy": spent}

    def update_main_process_results(self, trainer: Trainer, extra: dict[str, Any]) -> None:
        super().update_main_process_results(trainer, extra)
        vars(trainer.strategy.outcome).update(torch.load(extra["outcome"], weights_only=True))  # type: ignore[attr-defined]
        Path(extra["outcome"]).unlink()
        take_over_spending(trainer.lightning_module, extra["privacy"])
