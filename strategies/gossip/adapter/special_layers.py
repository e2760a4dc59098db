"""Layers that need preparing: lazy ones and quantizers have no shapes yet, and embeddings may have sparse gradients."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn, optim

from litflock.strategies.gossip.adapter import internals, step_internals
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.site.attributes.copies import undoer
from litflock.strategies.gossip.site.optimizers import parameters_of


class _HasGoneFarEnough(BaseException):
    """Ends the trial step before it can log, or train."""


def shape_lazy_layers(trainer: Trainer) -> None:
    """Run the step on one batch as far as the last lazy layer, and take back what else it did."""
    module = trainer.lightning_module
    if not (waiting := {layer: name for name, layer in module.named_modules() if step_internals.is_lazy(layer)}):
        return

    def stop(*_: Any, **__: Any) -> NoReturn:
        raise _HasGoneFarEnough

    def note(layer: nn.Module, _: Any) -> None:
        waiting.pop(layer, None)
        if not waiting:
            stop()

    with ExitStack() as stack, torch.no_grad():
        step = stack.enter_context(step_internals.trial_step(trainer))
        stack.enter_context(_unchanged(module))
        for layer in waiting:
            stack.enter_context(layer.register_forward_pre_hook(note))
        for name, stand_in in {"log": lambda *_, **__: None, "manual_backward": stop}.items():
            stack.enter_context(internals.replaced(module, name, stand_in))
        with suppress(_HasGoneFarEnough):
            step()
    if waiting:
        raise UnsupportedError(
            f"{next(iter(waiting.values()))} is a lazy layer that the first batch does not reach before a backward "
            "pass, so the nodes cannot know its shape. Run a batch through it in `setup`."
        )


@contextmanager
def _unchanged(module: nn.Module) -> Iterator[None]:
    undo = undoer(module)
    buffers = {each: each.clone() for each in module.buffers() if not nn.parameter.is_lazy(each)}
    norms = [layer for layer in module.modules() if layer.training and getattr(layer, "track_running_stats", False)]
    for layer in norms:
        layer.training = False
    yield
    undo()
    for layer in norms:
        layer.training = True
    for buffer, before in buffers.items():
        if buffer.shape == before.shape:
            buffer.copy_(before)


@torch.no_grad()
def shape_quantizers(module: nn.Module) -> None:
    """One that observes each channel of a weight grows in its first call. Make that call now, with the same weight."""
    for layer in module.modules():
        quantizer: Any = getattr(layer, "weight_fake_quant", None)
        least = getattr(getattr(quantizer, "activation_post_process", None), "min_val", None)
        if least is not None and not least.numel():
            weight: Any = layer.weight
            norm: Any = getattr(layer, "bn", None)
            if norm is not None:
                scale = norm.weight / (norm.running_var + norm.eps).sqrt()
                weight = weight * scale.view(-1, *[1] * (weight.dim() - 1))
            quantizer(weight)


def sparse_layers(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse]


def make_gradients_dense(trainer: Trainer, stack: ExitStack) -> None:
    """Until `stack` closes, since gradients are summed as whole rows. `SparseAdam` gets those that are not zero."""
    for layer in sparse_layers(trainer.lightning_module):
        stack.enter_context(internals.replaced(layer, "sparse", False))
    dense: dict[Tensor, Tensor] = {}

    def to_sparse(optimizer: optim.Optimizer, *_: Any) -> None:
        dense.update({each: each.grad for each in parameters_of([optimizer]) if each.grad is not None})
        for parameter, gradient in dense.items():
            parameter.grad = gradient if gradient.is_sparse else gradient.to_sparse(1)

    def to_dense(*_: Any) -> None:
        for parameter, gradient in dense.items():
            parameter.grad = gradient
        dense.clear()

    for optimizer in trainer.optimizers:
        if isinstance(optimizer, optim.SparseAdam):
            stack.enter_context(optimizer.register_step_pre_hook(to_sparse))
            stack.enter_context(optimizer.register_step_post_hook(to_dense))
