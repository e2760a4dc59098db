"""The Trainer's part in a step: which parameters are trained, and each node's unscaling, hooks and clipping."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch.optim import Optimizer

from litflock.common.errors import UsageError
from litflock.common.lightning import overrides
from litflock.strategies.gossip.adapter import internals
from litflock.strategies.gossip.adapter.privacy.opacus_parts import is_private
from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.adapter.skew import SkewWarning
from litflock.strategies.gossip.adapter.steps import step_runner
from litflock.strategies.gossip.algorithms.local import Clipping
from litflock.strategies.gossip.site.optimizers import parameters_of


class TrainerLearner:
    """See `site.round.Learner`."""

    def __init__(self, run: Run, skew: SkewWarning) -> None:
        self._run = run
        self._trainer = run.trainer
        self._nodes = run.nodes
        self._parameters = set(parameters_of(run.trainer.optimizers))
        self.is_manual = not run.trainer.lightning_module.automatic_optimization
        self.observe = skew.observe
        self.make_private: Callable[[], None] = lambda: None

    def follow_layout(self) -> bool:
        run, exchanged = self._run, self._nodes.tensors.layout.starts
        held = parameters_of(self._trainer.optimizers)
        if not (unfrozen := [each for each in held if each.requires_grad and each not in exchanged]):
            return False
        is_steady = not (run.options.presence.has_faults or run.presence.sample_size or is_private(self._trainer))
        if not (is_steady and self._parameters.issuperset(unfrozen)):
            raise UsageError(
                "A parameter was unfrozen or added during a gossip run. That works only for one that an optimizer has "
                "held from the start, and with no participation, faults or Opacus. Run one `fit` per phase instead."
            )
        self._nodes.change_layout([*exchanged, *unfrozen])
        run.steps = step_runner(self._trainer, self._nodes, run.options.process.fuse)
        return True

    def losses(self) -> list[torch.Tensor | float]:
        return [output.get("loss", 0.0) for output in self._run.outputs]

    def unscale(self, optimizer: Optimizer) -> list[int]:
        scaler: torch.amp.GradScaler | None = getattr(self._trainer.precision_plugin, "scaler", None)
        if scaler is None or not scaler.is_enabled():
            return []
        tensors = self._nodes.tensors

        def unscale(slot: int) -> None:
            if any(tensors.has_grad[slot]):
                scaler.unscale_(optimizer)
                scaler.update()

        self._nodes.each_model(unscale, "unscale")
        tensors.zero_missing_gradients()
        finite = self._nodes.checks.read_flags(tensors.grad.isfinite().all(dim=1))
        return [slot for slot, is_finite in enumerate(finite) if not is_finite]

    def run_hooks(self, optimizer: Optimizer, clips: bool) -> Clipping | None:
        trainer, hook = self._trainer, "on_before_optimizer_step"
        has_hooks = overrides(trainer.lightning_module, LightningModule, hook, "configure_gradient_clipping") or any(
            overrides(callback, Callback, hook)
            for callback in trainer.callbacks  # type: ignore[attr-defined]
        )
        if not has_hooks and not (clips and trainer.gradient_clip_val):
            return _clipping(trainer.gradient_clip_val, trainer.gradient_clip_algorithm)

        def run(_: int) -> None:
            internals.run_step_hooks_and_clip(trainer, optimizer)

        with nullcontext([]) if clips else self._noting_clipping() as asked:
            if has_hooks:
                self._nodes.tensors.split_gradients()
                self._nodes.each(run, "before_step", with_grads=True)
            else:
                self._nodes.each_model(run, "before_step")
        return asked[0] if asked else None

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
