"""At a real site, hands a rule its gradients while the backward pass is still running."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from litflock.strategies.gossip.adapter import internals, step_internals
from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.execution.backend import Steps
from litflock.strategies.gossip.site.round import Round
from litflock.strategies.gossip.site.rule import Rule


class Overlap:
    def __init__(self, run: Run, round: Round, rule: Rule) -> None:
        self._run = run
        self._trainer = run.trainer
        self._round = round
        self._rule = rule

    def run(self, steps: Steps, point: Tensor | None) -> list[Any]:
        """Each slot's output. Every process must call it."""
        algorithm, nodes = self._rule.algorithm, steps.nodes
        if not (algorithm.early_parts() and self._is_last_word(steps)):
            return self._run.steps.run(steps, point)
        algorithm.before_last_pass(self._rule.step())
        # Several nodes take turns, and a site's several devices first take their mean.
        if nodes.count > 1 or nodes.channel.replicas > 1:
            outputs = self._run.steps.run(steps, point)
        else:
            outputs = nodes.each(lambda _: self._step(steps), steps.name, moment=steps.moment, with_grads=True)
        # At once, since the others may be waiting for this process inside their backward passes.
        self._round.pool_checked_gradients()
        return outputs

    def _is_last_word(self, steps: Steps) -> bool:
        """Whether this backward pass leaves the gradient as it is to be sent. All processes agree on that."""
        is_reworked = self._rule.setup.is_private or getattr(self._trainer.precision_plugin, "scaler", None) is not None
        is_last = not (internals.is_accumulating(self._trainer) or step_internals.skips_backward(self._trainer))
        return steps.nodes.channel.size > 1 and is_last and not is_reworked and steps.obstacle() is None

    def _step(self, steps: Steps) -> Any:
        # A backward pass inside the user's step does not count, as the step may clear its gradient again.
        with steps.precision():
            output = steps.forward(0)
        with self._handing_in(steps):
            return steps.backward(output)

    @contextmanager
    def _handing_in(self, steps: Steps) -> Iterator[None]:
        nodes, algorithm = steps.nodes, self._rule.algorithm
        parameters = list(nodes.tensors.layout.exchanged.values())
        parts = [parameters[part.start : part.stop] for part in algorithm.early_parts()]
        waiting = [{id(each) for each in part} for part in parts]

        def note(parameter: Tensor) -> None:
            for ids in waiting:
                ids.discard(id(parameter))
            while waiting and not waiting[0]:
                waiting.pop(0)
                hand_in(parts.pop(0))

        @torch.no_grad()
        def hand_in(part: Sequence[Any]) -> None:
            # A node's turn has no process group.
            active, nodes.active = nodes.active, None
            try:
                algorithm.pool_early(self._rule.step(), [each.grad for each in part])
            finally:
                nodes.active = active

        with ExitStack() as hooks:
            for parameter in parameters:
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(note))
            yield
