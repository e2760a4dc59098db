"""One optimizer step of all nodes: hooks and clipping per node, then the update rule."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from litflock.common.errors import UsageError
from litflock.strategies.gossip.adapter.describe import Columns, batch_norms
from litflock.strategies.gossip.adapter.gradients import GradientPreparation
from litflock.strategies.gossip.adapter.skew import SkewWarning
from litflock.strategies.gossip.algorithms import Algorithm, Step
from litflock.strategies.gossip.errors import DivergedError
from litflock.strategies.gossip.net.links import GraphLinks
from litflock.strategies.gossip.options import Settings
from litflock.strategies.gossip.site.nodes import Nodes
from litflock.strategies.gossip.site.streams import Position


class Updater:
    """Drives an `Algorithm`, whose state is in the store."""

    def __init__(
        self,
        trainer: Trainer,
        algorithm: Algorithm,
        nodes: Nodes,
        links: GraphLinks,
        position: Position,
        settings: Settings,
        skew: SkewWarning,
    ) -> None:
        self._trainer, self._algorithm, self._nodes, self._position = trainer, algorithm, nodes, position
        self.links, self._settings, self.skew = links, settings, skew
        self._rule = nodes.rule
        #: Whether the nodes are between two consistent states, which no checkpoint may hold.
        self.is_mid_step = False
        #: Under Opacus, clips the gradients and adds the noise.
        self.make_private: Callable[[], None] = lambda: None
        self._point: Tensor | None = None
        self._has_begun = self._has_observed = False
        tensors = nodes.tensors
        self._preparation, self._columns = GradientPreparation(trainer, nodes), Columns(trainer, tensors)
        self._batch_norms = batch_norms(trainer.lightning_module, tensors)
        self._statistics = [name for layer in self._batch_norms.values() for name in (layer.mean, layer.variance)]
        # A buffer that is no part of the model may hold a value from a batch, and so never leaves its process.
        kept = tensors.unsaved if trainer.world_size > 1 else ()
        floats = (n for n in tensors.buffer_names if n not in kept and tensors.stacks[n].is_floating_point())
        self._mixed_buffers = [
            name
            for name in floats
            if (settings.mix_buffers or algorithm.mixes_buffers) and tensors.stacks[name].isfinite().all()
        ]

    @contextmanager
    def training_pass(self) -> Iterator[Tensor | None]:
        """Begin a step, or go on with one that accumulates. Gives where the rule wants its gradient taken."""
        self._nodes.refuse_edits()
        self.is_mid_step = True
        if not self._has_begun:
            self._begin()
        with self._algorithm.training_pass(self._step()) as fixes_batch_norm:
            fixed = [layer for layer in self._batch_norms if layer.training] if fixes_batch_norm else []
            for layer in fixed:
                layer.training = False
            try:
                yield self._point
            finally:
                for layer in fixed:
                    layer.training = True

    def step_automatically(self, optimizer: Optimizer, **kwargs: Any) -> None:
        """The gradients are in. Clip them, step and mix."""
        nodes, tensors, algorithm = self._nodes, self._nodes.tensors, self._algorithm
        # First of all, since rules, the skew warning and errors all tell other nodes of the gradient.
        self.make_private()
        overflowed = self._preparation.unscale(optimizer)
        if algorithm.pools_gradients:
            self._drop_gradients(overflowed)
            self._check_gradients()
            algorithm.pool_gradients(self._step())
            overflowed = []
        clipping = self._preparation.run_hooks(optimizer, clips=not algorithm.clips_gradients)
        # Such a node skips its own step, and still mixes.
        self._drop_gradients(overflowed)
        self._check_gradients()
        if algorithm.needs_gradients and not algorithm.pools_gradients:
            # Such a rule may mix through the gradient, so no parameter may sit the step out.
            tensors.set_has_grad(True)

        def local_step() -> None:
            if not (nodes.attributes.agree_on(optimizer.param_groups) and nodes.optimizers.step_together(**kwargs)):
                nodes.accept_weights()
                nodes.each(lambda _: optimizer.step(**kwargs), "optimizer_step", with_grads=True)

        def settings_by_node() -> list[list[dict[str, Any]]] | None:
            if nodes.attributes.agree_on(optimizer.param_groups):
                return None
            nodes.accept_weights()
            return nodes.each(lambda _: [dict(group) for group in optimizer.param_groups], "optimizer_step")

        def finish_own_step() -> None:
            # With no gradients on show this moves nothing, and tells the schedulers that a step was taken.
            optimizer.step(**kwargs)
            self._refuse_divergence(tensors.x, "weights")

        self._update(local_step, clipping=clipping, finish_own_step=finish_own_step, settings_by_node=settings_by_node)
        tensors.set_has_grad(False)

    @contextmanager
    def manual_steps(self) -> Iterator[None]:
        """Whatever the block does to the weights is the local step."""
        x = self._nodes.tensors.x
        with self.training_pass():
            before = x.clone()
            yield
        after = x.clone()
        x.copy_(before)
        self._update(lambda: x.copy_(after))

    def final_rounds(self) -> None:
        self.start()
        first = -(-self._position.steps // self._settings.local_steps)
        with torch.no_grad():
            for index in range(self._settings.final_rounds):
                self.links.round = first + index
                self._algorithm.final_round(self._step())
                self._mix_buffers()
        if self._rule.per_node or self._rule.per_link:
            self._rule.per_node, self._rule.per_link, self._rule.has_started = {}, {}, False
        self._nodes.invalidate_average()

    def start(self) -> None:
        if not self._rule.has_started:
            with torch.no_grad():
                self._algorithm.start(self._step())
            self._rule.has_started = True

    @torch.no_grad()
    def restart(self) -> None:
        """After the rule has regrouped, with the new links in place."""
        self._algorithm.restart(self._step())

    def _begin(self) -> None:
        self._refuse_new_parameters()
        self.start()
        self.links.round = self._position.steps // self._settings.local_steps
        with torch.no_grad():
            if self._position.steps % self._settings.local_steps == 0:
                self._algorithm.start_round(self._step())
                self._nodes.accept_weights()
            rule = self._algorithm
            self._point = (rule.gradient_point if self._exchanges else rule.local_gradient_point)(self._step())
        self._has_begun, self._has_observed = True, False

    @torch.no_grad()
    def _update(self, local_step: Callable[[], Any], **more: Any) -> None:
        def checked_step() -> None:
            local_step()
            self._refuse_divergence(self._nodes.tensors.x, "weights")

        if self._exchanges:
            self._algorithm.update(self._step(checked_step, **more))
            self._mix_buffers()
        else:
            self._algorithm.local_update(self._step(checked_step, **more))
        self._position.steps += 1
        self._point, self._has_begun = None, False
        self._nodes.accept_weights()

    @property
    def begins_round(self) -> bool:
        """Whether the next batch is the first of a round, with no gradients accumulated."""
        is_first = self._position.steps % self._settings.local_steps == 0
        return is_first and not self._has_begun and not any(map(any, self._nodes.tensors.has_grad))

    @property
    def _exchanges(self) -> bool:
        return (self._position.steps + 1) % self._settings.local_steps == 0

    def _step(self, local_step: Callable[[], None] | None = None, **more: Any) -> Step:
        tensors, groups = self._nodes.tensors, self._columns.groups()
        return Step(
            index=self._position.steps,
            x=tensors.x,
            grad=tensors.grad,
            # Some optimizers choose their own rate, and say None.
            lr=groups.spread([float(group.get("lr") or 0) for group in groups.settings], like=tensors.x),
            local_step=local_step or _no_local_step,
            links=self.links,
            state=self._rule.per_node,
            link_state=self._rule.per_link,
            shared=self._rule.shared,
            buffers={name: tensors.stacks[name][:-1] for name in self._statistics},
            parameter_groups=groups,
            **more,
        )

    def _drop_gradients(self, slots: list[int]) -> None:
        for slot in slots:
            flags = self._nodes.tensors.has_grad[slot]
            flags[:] = [False] * len(flags)

    def _check_gradients(self) -> None:
        tensors = self._nodes.tensors
        tensors.zero_missing_gradients()
        self._refuse_divergence(tensors.grad, "gradient")
        if not self._has_observed:
            self.skew.observe(self._position.steps, tensors.grad)
            self._has_observed = True

    def _mix_buffers(self) -> None:
        stacks = [self._nodes.tensors.stacks[name][:-1] for name in self._mixed_buffers]
        if stacks:
            sizes = [stack.shape[1:].numel() for stack in stacks]
            mixed = self._algorithm.mix_buffers(
                self._step(),
                torch.cat([stack.reshape(len(stack), size) for stack, size in zip(stacks, sizes, strict=True)], dim=1),
            )
            for stack, part in zip(stacks, mixed.split(sizes, dim=1), strict=True):
                stack.copy_(part.view(stack.shape))

    def _refuse_divergence(self, rows: Tensor, what: str) -> None:
        """At once on a CPU. A GPU's flags are read when the batch ends, which is before any checkpoint."""
        # A sum is the cheapest test. Finite numbers that overflow it get a second look.
        if rows.is_cpu and rows.sum().isfinite():
            return
        finite, step, numbers = rows.isfinite().all(dim=1), self._position.steps, list(self._nodes.numbers)

        def refuse() -> None:
            nodes = [str(numbers[slot]) for slot, is_finite in enumerate(finite.tolist()) if not is_finite]
            named = ", ".join(nodes[:8]) + (", ..." if len(nodes) > 8 else "")
            raise DivergedError(
                f"NaN or infinity in the {what} of node{'s' if len(nodes) > 1 else ''} {named} at step "
                f"{step}. Check the data there, or lower the learning rate or clip the gradients."
            )

        self._nodes.checks.require(finite.all(), refuse)

    def _refuse_new_parameters(self) -> None:
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        known = {id(parameter) for parameter in self._nodes.tensors.trained.values()}
        if any(each.requires_grad and id(each) not in known for group in groups for each in group["params"]):
            raise UsageError("A parameter was unfrozen or added during a gossip run. Run one `fit` per phase instead.")


def _no_local_step() -> None:
    raise RuntimeError("An update rule may call step.local_step() only in update().")
