"""What happens to each node's gradients between the backward pass and the rule: unscaling, hooks and clipping."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from litflock.common.lightning import overrides
from litflock.strategies.gossip.adapter import internals
from litflock.strategies.gossip.algorithms.local import Clipping
from litflock.strategies.gossip.site.nodes import Nodes


class GradientPreparation:
    def __init__(self, trainer: Trainer, nodes: Nodes) -> None:
        self._trainer, self._nodes = trainer, nodes

    def unscale(self, optimizer: Optimizer) -> list[int]:
        """Undo each node's loss scale, and return the slots whose gradients overflowed."""
        scaler: torch.amp.GradScaler | None = getattr(self._trainer.precision_plugin, "scaler", None)
        if scaler is None or not scaler.is_enabled():
            return []
        tensors = self._nodes.tensors

        def unscale(slot: int) -> None:
            if any(tensors.has_grad[slot]):
                scaler.unscale_(optimizer)
                scaler.update()

        self._nodes.each(unscale, "unscale", with_grads=True)
        tensors.zero_missing_gradients()
        finite = self._nodes.checks.read_flags(tensors.grad.isfinite().all(dim=1))
        return [slot for slot, is_finite in enumerate(finite) if not is_finite]

    def run_hooks(self, optimizer: Optimizer, clips: bool) -> Clipping | None:
        """Run the hooks before the step as each node. Unless it `clips`, return the clipping that was asked for."""
        trainer, hook = self._trainer, "on_before_optimizer_step"
        has_hooks = overrides(trainer.lightning_module, LightningModule, hook, "configure_gradient_clipping") or any(
            overrides(callback, Callback, hook)
            for callback in trainer.callbacks  # type: ignore[attr-defined]
        )
        if not has_hooks and not (clips and trainer.gradient_clip_val):
            return _clipping(trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
        if clips:
            self._take_turns(optimizer)
            return None
        with self._noting_clipping() as asked:
            self._take_turns(optimizer)
        return asked[0] if asked else None

    def _take_turns(self, optimizer: Optimizer) -> None:
        self._nodes.each(
            lambda _: internals.run_step_hooks_and_clip(self._trainer, optimizer), "before_step", with_grads=True
        )

    @contextmanager
    def _noting_clipping(self) -> Iterator[list[Clipping | None]]:
        """The Trainer's flag and a module's `self.clip_gradients` both end in the precision plug-in's method."""
        plugin: Any = self._trainer.precision_plugin
        asked: list[Clipping | None] = []

        def note(optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: Any = None) -> None:
            asked.append(_clipping(clip_val, gradient_clip_algorithm))

        plugin.clip_gradients = note
        try:
            yield asked
        finally:
            del plugin.clip_gradients


def _clipping(limit: float | None, algorithm: Any) -> Clipping | None:
    return Clipping(float(limit), by_value=algorithm == "value") if limit and limit > 0 else None
