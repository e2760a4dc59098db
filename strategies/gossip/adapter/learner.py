"""The Trainer's part in a step: each node's unscaling, hooks, clipping and call of the optimizer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch.optim import Optimizer

from litflock.common.lightning import overrides
from litflock.strategies.gossip.adapter import internals, step_internals
from litflock.strategies.gossip.adapter.owners import runs_per_node
from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.adapter.skew import SkewWarning
from litflock.strategies.gossip.adapter.trained import TrainedParameters
from litflock.strategies.gossip.algorithms.local import Clipping
from litflock.strategies.gossip.site.rule import Rule


class TrainerLearner:
    """See `site.round.Learner`."""

    def __init__(self, run: Run, rule: Rule, skew: SkewWarning) -> None:
        self._run = run
        self._trainer = run.trainer
        self._nodes = run.nodes
        self.trained = TrainedParameters(run, rule)
        self.is_manual = not run.trainer.lightning_module.automatic_optimization
        self.observe = skew.observe
        self.make_private: Callable[[], None] = lambda: None

    def follow_layout(self) -> None:
        self.trained.follow()

    def clears_gradients(self) -> bool:
        return step_internals.zeroes_gradients(self._trainer)

    def own_step(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None, **kwargs: Any
    ) -> Callable[[], Any] | None:
        plugin = self._trainer.precision_plugin
        if step_internals.has_own_optimizer_step(plugin):
            return partial(
                step_internals.step_through_plugin, self._trainer, optimizer, closure or (lambda: None), **kwargs
            )
        return partial(optimizer.step, closure=closure, **kwargs) if closure else None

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
        trainer, nodes, hook = self._trainer, self._nodes, "on_before_optimizer_step"
        callbacks = [each for each in trainer.callbacks if overrides(each, Callback, hook)]  # type: ignore[attr-defined]
        is_per_node = any(map(runs_per_node, callbacks))
        has_hooks = overrides(trainer.lightning_module, LightningModule, hook, "configure_gradient_clipping")
        if not (has_hooks or callbacks or (clips and trainer.gradient_clip_val)):
            return _clipping(trainer.gradient_clip_val, trainer.gradient_clip_algorithm)

        def run_callbacks(_: int) -> None:
            step_internals.run_callbacks_before_step(trainer, optimizer)

        def run_the_rest(slot: int) -> None:
            if is_per_node:
                run_callbacks(slot)
            step_internals.run_step_hook_and_clip(trainer, optimizer)

        is_per_node |= not nodes.tensors.is_one_model
        with ExitStack() as stack:
            asked = [] if clips else stack.enter_context(self._noting_clipping())
            if callbacks and not is_per_node:
                nodes.each_model(run_callbacks, "before_step")
            if has_hooks or is_per_node:
                nodes.tensors.split_gradients()
                nodes.each(run_the_rest, "before_step", with_grads=True)
            else:
                nodes.each_model(run_the_rest, "before_step")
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


def clip_personal_layers_apart(run: Run, stack: ExitStack) -> None:
    """Until `stack` closes. One norm of all gradients would differ between sites, and set their shared layers apart."""
    plugin = run.trainer.precision_plugin
    clip = plugin.clip_grad_by_norm

    def clip_each_part(optimizer: Optimizer, limit: float) -> None:
        personal = set(run.nodes.tensors.layout.personal_parameters.values())
        for is_personal in False, True:
            part = [each for each in plugin.main_params(optimizer) if (each in personal) == is_personal]
            with internals.replaced(plugin, "main_params", lambda _, part=part: part):
                clip(optimizer, limit)

    if run.nodes.tensors.layout.personal_parameters:
        stack.enter_context(internals.replaced(plugin, "clip_grad_by_norm", clip_each_part))
