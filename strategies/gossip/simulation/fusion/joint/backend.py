"""Computes a group's training steps as one, or leaves them untouched for the next back end."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from litflock.strategies.gossip.execution.backend import Loop, Steps
from litflock.strategies.gossip.execution.errors import NotFusable
from litflock.strategies.gossip.execution.fused_forward import FusedForward
from litflock.strategies.gossip.execution.group import Call, Pass
from litflock.strategies.gossip.execution.screening import screen_first
from litflock.strategies.gossip.execution.settings import AttributeWatch
from litflock.strategies.gossip.execution.structure import flatten
from litflock.strategies.gossip.simulation.fusion.joint.step import JointStep, Stacks
from litflock.strategies.gossip.site.streams import borrowed_generators


class Joint:
    """What it refuses is still fused, with turns, so it says nothing to the user."""

    def __init__(self, forward: FusedForward) -> None:
        self._forward = forward
        self._network = forward.network
        #: Why the nodes take turns from now on.
        self.refusal: str | None = None
        #: The torch functions of each way through the step that has been compared with a plain run.
        self._checked: set[Hashable] = set()

    def run(self, steps: Steps, slots: range, point: Tensor | None) -> Iterator[list[Any]]:
        if self.refusal is not None or not steps.is_training:
            return
        settings = self._network.settings()
        step = None
        size = 0
        with self._giving_way(), steps.precision():
            if (batches := _stacked([steps.batches[slot] for slot in slots])) is not None:
                step = JointStep.begun(self._network, steps.name, batches)
        if step is None:
            return
        calls = [Call(slot, *step.arguments.at(row)) for row, slot in enumerate(slots)]
        if not self._forward.is_screened(steps, calls[0], settings):
            yield from screen_first(self._forward, steps, calls[0], settings, point)
        with self._giving_way(), borrowed_generators(steps.device):
            size = self._forward.group_size(steps, calls[0], settings)
        for start in range(0, len(slots), size) if size else ():
            rows = slice(start, start + size)
            outputs = None
            try:
                with self._giving_way(), _buffers_put_back_on_failure(steps, slots[rows]):
                    passes = self._passes(steps, calls[rows], settings, point)
                    outputs = self._finish(steps, slots[rows], step.of(rows), passes)
                    # The remains of its graph would lie among the next group's activations, and split the free memory.
                    del passes
            except Exception:
                # If the network or the batch is at fault, this raises the error that the user would expect.
                list(Loop().run(steps, slots[rows], point))
                raise
            if outputs is None:
                return
            yield outputs

    @contextmanager
    def _giving_way(self) -> Iterator[None]:
        try:
            yield
        except NotFusable as reason:
            self.refusal = str(reason)

    def _passes(self, steps: Steps, calls: list[Call], settings: Hashable, point: Tensor | None) -> list[Pass]:
        stacks = steps.nodes.tensors.stacks_at(point)
        with borrowed_generators(steps.device):
            passes = list(self._forward.passes(steps, calls, settings, stacks))
            served = {call for done in passes for call in done.group.calls}
            # A node that is alone on its side of a branch in the network.
            for call in (call for call in calls if call not in served):
                passes += self._forward.passes(steps, [call], settings, stacks)
        return passes

    def _finish(self, steps: Steps, slots: range, step: JointStep, passes: list[Pass]) -> list[Any]:
        # The step's backward pass ends at these, and the network's starts from them.
        ends = [[each.detach().requires_grad_(each.requires_grad) for each in done.outputs] for done in passes]
        answers = _in_slot_order(passes, ends)
        with steps.precision():
            results = step.results(answers)
            if step.functions not in self._checked and not step.agrees_with_plain(answers, results):
                raise NotFusable("the step gives other results under torch.vmap than by itself")
        self._checked.add(step.functions)
        self._refuse_unlike_nodes(steps, slots, step)
        loss = steps.joint_loss(results.value()[0])
        if loss is None or not loss.requires_grad or loss.numel() != len(slots):
            raise NotFusable("the step returns no loss to differentiate")
        _backward(loss.sum(), passes, ends)
        results = Stacks([each.detach() for each in results.tensors], results.structure)
        return [steps.conclude(slot, *results.at(row).value()) for row, slot in enumerate(slots)]

    def _refuse_unlike_nodes(self, steps: Steps, slots: range, step: JointStep) -> None:
        """The step and the network have run with the first node's attributes."""
        if steps.nodes.attributes.are_identical():
            return
        watch = AttributeWatch(self._network.current())
        with steps.nodes.taking_turns():
            for slot in slots:
                steps.nodes.attributes.show(slot)
                if watch.differ_in(self._network.current()) or not step.would_read_the_same():
                    raise NotFusable("the step or the network reads attributes that differ between nodes")


def _stacked(batches: Sequence[Any]) -> Stacks | None:
    """None for batches of unequal shapes. Padding serves those better, and needs the nodes' turns."""
    parts = [Call(0, *flatten(batch)) for batch in batches]
    if len({each.signature for each in parts}) != 1 or not parts[0].tensors:
        return None
    if any(tensor.requires_grad for each in parts for tensor in each.tensors):
        raise NotFusable("the batch needs a gradient")
    return Stacks(list(map(torch.stack, zip(*(each.tensors for each in parts), strict=True))), parts[0].structure)


def _in_slot_order(passes: Sequence[Pass], outputs: Sequence[list[Tensor]]) -> Stacks:
    if len(passes) == 1:
        return Stacks(outputs[0], passes[0].structure)
    kinds = {(p.structure, *((each.shape[1:], each.dtype, each.requires_grad) for each in p.outputs)) for p in passes}
    if len(kinds) > 1:
        raise NotFusable("the kind of the network's result differs between nodes")
    places = sorted(
        (call.slot, index, row) for index, done in enumerate(passes) for row, call in enumerate(done.group.calls)
    )
    rows = [[column[index][row] for _, index, row in places] for column in zip(*outputs, strict=True)]
    return Stacks(list(map(torch.stack, rows)), passes[0].structure)


def _backward(loss: Tensor, passes: Sequence[Pass], ends: Sequence[list[Tensor]]) -> None:
    loss.backward()
    for done, own in zip(passes, ends, strict=True):
        # A weight that only an unused output depends on must get no gradient, not one of zero.
        used = [(output, end.grad) for output, end in zip(done.outputs, own, strict=True) if end.grad is not None]
        if used:
            roots, gradients = zip(*used, strict=True)
            done.group.backward(roots, gradients, range(len(done.group.calls)))


@contextmanager
def _buffers_put_back_on_failure(steps: Steps, slots: range) -> Iterator[None]:
    """They are all that a forward pass changes, as in BatchNorm's statistics."""
    tensors = steps.nodes.tensors
    names = [name for name in tensors.layout.buffers if name not in tensors.shared]
    rows = [tensors.stacks[name][slots.start : slots.stop] for name in names]
    before = [each.clone() for each in rows]
    try:
        yield
    except BaseException:
        if rows:
            torch._foreach_copy_(rows, before)
        raise
