"""The private parts of Lightning's optimization loop, and of torch's lazy layers, that gossip calls out of turn."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer import call
from lightning_utilities import apply_to_collection
from torch import nn
from torch.optim import Optimizer

from litflock.common.batches import NodeBatches
from litflock.strategies.gossip.adapter.internals import replaced

_LIGHTNING = ("lightning.", "pytorch_lightning.")


def is_lightnings(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith(_LIGHTNING)


def zeroes_gradients(trainer: Trainer) -> bool:
    """Whether Lightning calls `zero_grad` in the running batch."""
    is_first = trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0
    return is_first and trainer.lightning_module.automatic_optimization and not skips_backward(trainer)


def skips_backward(trainer: Trainer) -> bool:
    """As in the last epoch of `StochasticWeightAveraging`, which only takes BatchNorm's statistics."""
    return trainer.fit_loop.epoch_loop.automatic_optimization._skip_backward


def run_zero_grad_hooks(trainer: Trainer) -> None:
    optimizer, batch_index = trainer.optimizers[0], trainer.fit_loop.epoch_loop.batch_idx
    call._call_callback_hooks(trainer, "on_before_zero_grad", optimizer)
    call._call_lightning_module_hook(trainer, "on_before_zero_grad", optimizer)
    call._call_lightning_module_hook(trainer, "optimizer_zero_grad", trainer.current_epoch, batch_index, optimizer)


def run_callbacks_before_step(trainer: Trainer, optimizer: Optimizer) -> None:
    call._call_callback_hooks(trainer, "on_before_optimizer_step", optimizer)


def run_step_hook_and_clip(trainer: Trainer, optimizer: Optimizer) -> None:
    """What Lightning does between the closure and the step, but for the callbacks' part."""
    with replaced(trainer, "callbacks", []):
        trainer.precision_plugin._after_closure(trainer.lightning_module, optimizer)


def has_own_optimizer_step(plugin: Any) -> bool:
    return not is_lightnings(plugin.optimizer_step)


def step_through_plugin(trainer: Trainer, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
    """The hooks and the clipping are behind, and run again only inside a closure that evaluates the loss again."""
    plugin, after_closure = trainer.precision_plugin, trainer.precision_plugin._after_closure

    def evaluate() -> Any:
        with replaced(plugin, "_after_closure", after_closure):
            return closure()

    with replaced(plugin, "_after_closure", lambda *_: None):
        return plugin.optimizer_step(optimizer, model=trainer.lightning_module, closure=evaluate, **kwargs)


def is_lazy(layer: nn.Module) -> bool:
    """Until its first call, even where a checkpoint has given it weights."""
    return hasattr(layer, "_initialize_hook")


@contextmanager
def trial_step(trainer: Trainer) -> Iterator[Callable[[], Any]]:
    """The stage's step on this process's first batch. Afterwards Lightning sets the loaders up anew."""
    module, trains = trainer.lightning_module, trainer.state.fn == "fit"
    loop: Any = trainer.fit_loop if trains else trainer._evaluation_loop
    loop.setup_data()
    batch = next(iter(loop._combined_loader))[0]
    batch = apply_to_collection(batch, NodeBatches, lambda each: each.batches[0])
    batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    batch = module._apply_batch_transfer_handler(batch, trainer.strategy.root_device)
    step = getattr(module, "training_step" if trains else "test_step" if trainer.testing else "validation_step")
    with trainer.precision_plugin.forward_context():
        yield functools.partial(step, batch, 0, *[0] * (not trains and len(loop._combined_loader.flattened) > 1))
    loop._combined_loader.reset()
    loop._combined_loader = None


def as_undistributed(trainer: Trainer, hook: Callable[..., Any]) -> Callable[..., Any]:
    """For a hook that refuses all of DDP's family, even in one process."""

    @functools.wraps(hook)
    def alone(*args: Any, **kwargs: Any) -> Any:
        with replaced(trainer, "_accelerator_connector", SimpleNamespace(is_distributed=False)):
            return hook(*args, **kwargs)

    return alone


def skip_own_backward(trainer: Trainer, stack: ExitStack) -> None:
    """Until `stack` closes. By the time that Lightning would start a backward pass, every node has run its own."""
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    stack.enter_context(replaced(loop, "_make_backward_fn", lambda optimizer: None))
