"""One training step, from top to bottom.

For each batch the Trainer calls `begin_batch`, `begin_step`, `compute`, `update` and `end_batch`. It leaves `update`
out while gradients accumulate, and under manual optimization. Every tensor has a row per node held: one, at a site.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from litflock.strategies.gossip.algorithms.local import Clipping
from litflock.strategies.gossip.algorithms.precision import wide_dtype
from litflock.strategies.gossip.errors import DivergedError
from litflock.strategies.gossip.site.attendance import Attendance
from litflock.strategies.gossip.site.nodes import Nodes
from litflock.strategies.gossip.site.rule import Rule
from litflock.strategies.gossip.site.written_buffers import kept_in_step

Closure = Callable[[], Any]


class Learner(Protocol):
    """The Trainer's part in a step."""

    is_manual: bool

    def follow_layout(self) -> None:
        """Give the nodes and the rule a new layout if other parameters are trained now."""

    def clears_gradients(self) -> bool:
        """Whether this batch starts from no gradients."""

    def own_step(self, optimizer: Optimizer, closure: Closure | None, **kwargs: Any) -> Callable[[], Any] | None:
        """One model's step. None where that is the optimizer's own, with no closure."""

    def make_private(self) -> None:
        """Under Opacus, clip each node's gradient and add the noise."""

    def unscale(self, optimizer: Optimizer) -> list[int]:
        """Undo each node's loss scale, and return the slots whose gradients overflowed."""

    def run_hooks(self, optimizer: Optimizer, clips: bool) -> Clipping | None:
        """Run the hooks before the step as each node. Unless it `clips`, return the clipping that was asked for."""

    def losses(self) -> list[Tensor | float]:
        """Each slot's in the latest batch, and 0 where it has skipped that."""

    def observe(self, step: int, gradients: Tensor) -> None:
        """Look at the nodes' own gradients, once in each step."""


class Round:
    def __init__(self, nodes: Nodes, rule: Rule, attendance: Attendance, learner: Learner) -> None:
        self._nodes = nodes
        self._rule = rule
        self._attendance = attendance
        self._learner = learner
        self._position = nodes.position
        self._local_steps = rule.setup.local_steps
        #: Whether the nodes are between two consistent states, which no checkpoint may hold.
        self.is_mid_step = False
        #: The calls of `compute` so far. An optimizer may ask for several in a batch.
        self.passes = 0
        self._has_begun_step = False
        self._is_pooled = False
        #: Where the rule wants this step's gradient taken, if not at the weights.
        self._point: Tensor | None = None

    # 1. Who is here

    def begin_batch(self) -> None:
        """Before the batch moves to the device, which the user's hooks may do for each node."""
        self._attendance.take()

    # 2. The user's forward and backward passes

    def begin_step(self) -> None:
        """Before each `compute`. It follows the layout, and asks the rule where to take the gradient."""
        nodes = self._nodes
        nodes.invalidate_average()
        nodes.refuse_edits()
        # One model stays whole until it moves, and an interrupted batch is simply read again.
        is_whole = nodes.are_one_model and not (self._learner.is_manual or nodes.need_own_gradients)
        self.is_mid_step |= not is_whole
        self.passes += 1
        if self._learner.clears_gradients():
            # There are some only if the module has left a step out, or its optimizer evaluates the loss again.
            nodes.clear_gradients(stepped=False)
        if not self._has_begun_step:
            self._ask_the_rule()

    def compute(self, run_steps: Callable[[Tensor | None], list[Any]]) -> list[Any]:
        """`run_steps` runs `training_step` as each node, at the given weights or else at its own."""
        nodes = self._nodes
        if self._rule.algorithm.pools_gradients:
            return self._compute_as_one_model(run_steps)
        if not self._learner.is_manual:
            with self._training_pass():
                return run_steps(self._point)
        # The module steps its optimizers itself, so whatever it does to the weights is the local step.
        weights = nodes.tensors.x
        with self._training_pass():
            before = weights.clone()
            outputs = run_steps(None)
        after = weights.clone()
        weights.copy_(before)
        self._step_and_exchange(lambda: weights.copy_(after))
        return outputs

    def _compute_as_one_model(self, run_steps: Callable[[Tensor | None], list[Any]]) -> list[Any]:
        """The steps may meet at BatchNorm and at their backward passes, and then call `pool_gradients` themselves."""
        self._is_pooled = False
        self._nodes.tensors.begin_batch(self._rule.shares())
        if self._nodes.need_own_gradients:
            self._nodes.tensors.split_gradients()
        # Opacus's part has put back and refused any write to a buffer.
        keeping = nullcontext() if self._rule.setup.is_private else kept_in_step(self._nodes)
        with keeping, self._nodes.moved_to(self._point), self._training_pass():
            outputs = run_steps(None)
        if self._learner.is_manual:
            self._step_and_exchange(lambda: None)
        return outputs

    @torch.no_grad()
    def _ask_the_rule(self) -> None:
        rule, algorithm = self._rule, self._rule.algorithm
        if not self._has_gradients:
            self._learner.follow_layout()
        if not self._nodes.tensors.layout.exchanged:
            # Only personal layers train so far, of which the rule knows nothing.
            self._has_begun_step = True
            return
        rule.start()
        rule.links.round, steps_done = divmod(self._position.steps, self._local_steps)
        if steps_done == 0:
            algorithm.start_round(rule.step())
            self._nodes.accept_weights()
        self._point = (algorithm.gradient_point if self._ends_round else algorithm.local_gradient_point)(rule.step())
        self._has_begun_step = True

    @contextmanager
    def _training_pass(self) -> Iterator[None]:
        with self._rule.algorithm.training_pass(self._rule.step()) as fixes_batch_norm:
            fixed = [layer for layer in self._nodes.columns.batch_norms if layer.training] if fixes_batch_norm else []
            for layer in fixed:
                layer.training = False
            try:
                yield
            finally:
                for layer in fixed:
                    layer.training = True

    # 3. The gradients, on their way to the rule

    def update(self, optimizer: Optimizer, compute_again: Closure, **kwargs: Any) -> None:
        """`compute_again` is for an optimizer that evaluates the loss several times. `kwargs` are for its `step`."""
        nodes = self._nodes
        clipping = self._prepare_gradients(optimizer)
        closure = self._closure_for(optimizer, compute_again)
        step = self._learner.own_step(optimizer, closure, **kwargs)
        self._step_and_exchange(
            lambda: nodes.step_optimizer(optimizer, step, **kwargs),
            clipping=clipping,
            settings_by_node=lambda: self._settings_by_node(optimizer),
            finish_own_step=lambda: self._finish_own_step(step or partial(optimizer.step, **kwargs)),
        )
        nodes.clear_gradients(stepped=True)

    def _prepare_gradients(self, optimizer: Optimizer) -> Clipping | None:
        """Returns the clipping that is left to the rule."""
        nodes, learner, algorithm = self._nodes, self._learner, self._rule.algorithm
        # First of all, since rules, the skew warning and errors all tell other nodes of the gradient.
        learner.make_private()
        nodes.personal_gradients.pass_on_overflow(nodes.tensors.grad)
        overflowed = learner.unscale(optimizer)
        if algorithm.pools_gradients:
            self._check_gradients(overflowed)
            if not self._is_pooled:
                self.pool_gradients()
            clipping = learner.run_hooks(optimizer, clips=not algorithm.clips_gradients)
            self._check_gradients([])
        else:
            clipping = learner.run_hooks(optimizer, clips=not algorithm.clips_gradients)
            self._check_gradients(overflowed)
            learner.observe(self._position.steps, nodes.tensors.grad)
            if algorithm.needs_gradients:
                # Such a rule may mix through the gradient, so no parameter may sit the step out.
                nodes.tensors.set_has_grad(True)
        if clipping and algorithm.clips_gradients:
            nodes.personal_gradients.clip(clipping, range(nodes.count))
        return clipping

    def _closure_for(self, optimizer: Optimizer, compute_again: Closure) -> Closure | None:
        """torch's own optimizers do without, but for LBFGS. Under Opacus the loss may not leave a node."""
        rule, nodes = self._rule, self._nodes
        if not rule.algorithm.pools_gradients or rule.setup.optimizer.is_stock or rule.setup.is_private:
            return None
        loss, answered = self._pooled_loss(), set[int | None]()

        def closure() -> Tensor:
            if nodes.active not in answered:
                answered.add(nodes.active)
                return loss.clone()
            with nodes.step_paused():
                compute_again()
                self._prepare_gradients(optimizer)
                return self._pooled_loss()

        return closure

    @torch.no_grad()
    def pool_gradients(self) -> None:
        """Give every node the gradient of all. Every process must call it."""
        self._nodes.tensors.synchronize()
        self._nodes.tensors.zero_missing_gradients()
        self._nodes.personal_gradients.pass_on_overflow(self._nodes.tensors.grad)
        if self._nodes.tensors.layout.exchanged:
            self._rule.algorithm.pool_gradients(self._rule.step())
        self._is_pooled = True

    def pool_checked_gradients(self) -> None:
        """The same, but a node whose own gradient is not finite ends first."""
        self._nodes.tensors.synchronize()
        self._check_gradients([])
        self.pool_gradients()

    def _pooled_loss(self) -> Tensor:
        rule, like = self._rule, self._nodes.tensors.x
        parts = [share * loss for share, loss in zip(rule.shares(), self._learner.losses(), strict=True)]
        total = torch.zeros(1, dtype=wide_dtype(like), device=like.device) + sum(parts)
        return self._nodes.sums.add_up("exchange", total)[0]

    def _check_gradients(self, overflowed: list[int]) -> None:
        tensors = self._nodes.tensors
        # Such a node skips its own step, and still mixes.
        for slot in overflowed:
            tensors.has_grad[slot][:] = [False] * len(tensors.has_grad[slot])
            self._nodes.personal_gradients.of(slot).clear()
        tensors.zero_missing_gradients()
        self._refuse_divergence(tensors.grad, "gradient")

    # 4. The rule takes the local step, sends, and merges what arrives

    @torch.no_grad()
    def _step_and_exchange(self, local_step: Callable[[], Any], **more: Any) -> None:
        rule = self._rule
        self.is_mid_step = True

        def checked_step() -> None:
            local_step()
            self._refuse_divergence(self._nodes.tensors.x, "weights")

        if not self._nodes.tensors.layout.exchanged:
            checked_step()
        elif self._ends_round:
            rule.algorithm.update(rule.step(checked_step, **more))
            rule.mix_buffers()
        else:
            rule.algorithm.local_update(rule.step(checked_step, **more))
        self._position.steps += 1
        self._point, self._has_begun_step = None, False
        self._nodes.accept_weights()

    def _settings_by_node(self, optimizer: Optimizer) -> list[list[dict[str, Any]]] | None:
        """Each node's parameter groups, where a hook has set them apart."""
        if self._nodes.attributes.agree_on(optimizer.param_groups):
            return None
        self._nodes.accept_weights()
        return self._nodes.each(lambda _: [dict(group) for group in optimizer.param_groups], "optimizer_step")

    def _finish_own_step(self, step: Callable[[], Any]) -> None:
        """For a rule that has moved the weights by its own arithmetic."""
        # With no other gradients on show this moves only personal layers, and tells the schedulers of the step.
        if self._nodes.tensors.layout.personal_parameters:
            self._nodes.accept_weights()
            self._nodes.each(lambda _: step(), "optimizer_step")
        else:
            step()
        self._refuse_divergence(self._nodes.tensors.x, "weights")

    # 5. The batch is done

    def end_batch(self, batch_index: int) -> None:
        self._position.batches += 1
        self._position.batch = batch_index + 1
        self._nodes.checks.end_batch()
        self.is_mid_step = False

    # Where the round stands

    @property
    def is_at_start(self) -> bool:
        """Whether the next batch is the first of a round, with no gradients accumulated."""
        return self._position.steps % self._local_steps == 0 and not (self._has_begun_step or self._has_gradients)

    @property
    def _ends_round(self) -> bool:
        return (self._position.steps + 1) % self._local_steps == 0

    @property
    def _has_gradients(self) -> bool:
        return not self._learner.is_manual and any(map(any, self._nodes.tensors.has_grad))

    def _refuse_divergence(self, rows: Tensor, what: str) -> None:
        """At once on a CPU. A GPU's flags are read when the batch ends, which is before any checkpoint."""
        # A sum is the cheapest test. Finite numbers that overflow it get a second look.
        if rows.is_cpu and rows.sum().isfinite():
            return
        finite, step, numbers = rows.isfinite().all(dim=1), self._position.steps, list(self._nodes.numbers)
        losses = self._learner.losses()

        def refuse() -> None:
            # BatchNorm's statistics may have taken the value in.
            self.is_mid_step = True
            slots = [slot for slot, is_finite in enumerate(finite.tolist()) if not is_finite]
            if len(finite) < len(numbers) - 1:
                # One row stands for all, so the losses must tell whose data is at fault.
                slots = [slot for slot, loss in enumerate(losses) if not math.isfinite(loss)] or [*range(len(losses))]
            nodes = [str(numbers[slot]) for slot in slots]
            named = ", ".join(nodes[:8]) + (", ..." if len(nodes) > 8 else "")
            raise DivergedError(
                f"NaN or infinity in the {what} of node{'s' if len(nodes) > 1 else ''} {named} at step "
                f"{step}. Check the data there, or lower the learning rate or clip the gradients."
            )

        self._nodes.checks.require(finite.all(), refuse)
