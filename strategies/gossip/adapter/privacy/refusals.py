"""What cannot be made private is refused before the first step."""

from typing import Any

from lightning.pytorch import Trainer
from torch.nn.modules.batchnorm import _BatchNorm

from litflock.strategies.gossip.adapter.loaders.base import training_loaders
from litflock.strategies.gossip.adapter.privacy.opacus_parts import (
    accountant_of,
    clips_in_backward,
    opacus_classes,
    was_made_private,
)
from litflock.strategies.gossip.errors import UnsupportedError

SKIPS_STEPS = (
    "BatchMemoryManager skips steps, which the nodes cannot do in lockstep. Use a smaller batch, and "
    "accumulate_grad_batches if you need a larger step."
)


def check_privacy(trainer: Trainer) -> None:
    private = list(filter(opacus_classes, trainer.optimizers))
    _refuse_plain_optimizers(trainer, has_private=bool(private))
    if not private:
        return
    for optimizer in private:
        _check_optimizer(optimizer, trainer.lightning_module.automatic_optimization)
    if getattr(trainer.precision_plugin, "scaler", None) is not None:
        raise UnsupportedError("Opacus would clip gradients that 16-mixed has scaled. Use bf16-mixed or 32-true.")
    if trainer.gradient_clip_val:
        raise UnsupportedError("Opacus clips each sample by max_grad_norm. Leave gradient_clip_val unset.")
    for name, layer in trainer.lightning_module.named_modules():
        # One that tracks its statistics is noticed when it writes them, so a hook may still call its `eval`.
        if isinstance(layer, _BatchNorm) and (layer.running_mean is None or not layer.track_running_stats):
            raise UnsupportedError(
                f"{name} normalizes by the batch, so one record changes the gradients of all others, which Opacus's "
                "clipping does not bound. Use GroupNorm."
            )
    _check_loaders(trainer)


def _refuse_plain_optimizers(trainer: Trainer, has_private: bool) -> None:
    plain = [optimizer for optimizer in trainer.optimizers if not opacus_classes(optimizer)]
    trained = {id(each) for optimizer in plain for group in optimizer.param_groups for each in group["params"]}
    for name, parameter in trainer.lightning_module.named_parameters():
        if id(parameter) in trained and parameter.requires_grad and (has_private or was_made_private(parameter)):
            raise UnsupportedError(
                f"{name} is trained by an optimizer that is not Opacus's, so it would be sent without clipping or "
                "noise. Return only optimizers that make_private has returned, or freeze the parameter."
            )


def _check_optimizer(optimizer: Any, is_automatic: bool) -> None:
    if any("Distributed" in name or "FSDP" in name for name in opacus_classes(optimizer)):
        raise UnsupportedError(
            f"{type(optimizer).__name__} sums gradients over all processes, which gossip never does. "
            "Call make_private on the plain network, which gives each node a DPOptimizer of its own."
        )
    if is_automatic and clips_in_backward(optimizer):
        raise UnsupportedError(
            "Ghost clipping happens in the backward() of Opacus's loss, which Lightning never calls. "
            "Set automatic_optimization = False, and call loss.backward() and optimizer.step() yourself."
        )
    accountant = accountant_of(optimizer)
    is_known = accountant is not None and type(accountant).step.__module__.startswith("opacus.")
    if optimizer.step_hook is not None and not is_known:
        raise UnsupportedError(
            "The optimizer has a step hook or an accountant of your own, which gossip cannot give each node's sampling "
            "rate. Keep the one that make_private attaches, and move your code to on_train_batch_end."
        )


def _check_loaders(trainer: Trainer) -> None:
    trainer.fit_loop.setup_data()
    loaders = training_loaders(trainer)
    if len(loaders) > 1:
        raise UnsupportedError(
            "Opacus accounts for one batch of one data set per step, but there are several training loaders. "
            "Join their data sets into one."
        )
    for loader in loaders:
        if "BatchSplittingSampler" in opacus_classes(getattr(loader, "batch_sampler", None)):
            raise UnsupportedError(SKIPS_STEPS)
        if loader.sampling_rate(0) is None:
            raise UnsupportedError(
                "Opacus's epsilon holds only if all records are equally likely to be in a batch, which a sampler of "
                "your own does not promise. Use `batch_size`, on a Subset if need be, and weigh the loss instead."
            )
