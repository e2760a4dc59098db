"""The back end for any module: each node's own step runs once, and waits at its call of the network for the others."""

import contextvars
import random
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from litflock.strategies.gossip.execution.backend import Steps
from litflock.strategies.gossip.execution.errors import ChangesState, NotFusable
from litflock.strategies.gossip.execution.fused_forward import FusedForward
from litflock.strategies.gossip.execution.group import Call, Pass
from litflock.strategies.gossip.execution.settings import AttributeWatch
from litflock.strategies.gossip.execution.structure import flatten
from litflock.strategies.gossip.execution.surroundings import held_tensors, open_block, tensor_tables
from litflock.strategies.gossip.simulation.fusion.handover import Gradients, recomputed_gradients, result_for
from litflock.strategies.gossip.simulation.fusion.shared_variables import shared_variables
from litflock.strategies.gossip.simulation.fusion.shared_writes import SharedWrites, undone
from litflock.strategies.gossip.site.streams import numpy_state, set_numpy_state, set_torch_state, torch_state
from litflock.strategies.gossip.site.torch_internals import torch_modes


class Interleaved:
    def __init__(self, forward: FusedForward) -> None:
        self._forward = forward
        #: By the name of the step.
        self._shared: dict[str, SharedWrites] = {}

    def run(self, steps: Steps, slots: range, point: Tensor | None) -> Iterator[list[Any]]:
        if steps.name not in self._shared:
            keeps = steps.nodes.attributes.keeps
            scopes = shared_variables(self._forward.network.module, steps.name, keeps)
            self._shared[steps.name] = SharedWrites(scopes, keeps, self._forward.insists)
        with steps.nodes.moved_to(point):
            step = _InterleavedStep(steps, self._forward, self._shared[steps.name])
            skips_batch = steps.is_training
            while slots:
                outputs = step.run_group(slots)
                yield outputs
                if step.refusal is not None:
                    raise step.refusal
                skips_batch &= all(output is None for output in outputs)
                slots = slots[len(outputs) :]
        if not step.calls_network and not skips_batch:
            raise NotFusable("the step does not call the network as a whole")


@dataclass(eq=False)
class _Node:
    """One node's step, under way."""

    slot: int
    task: greenlet
    #: The module's tensors as the step found them, and torch's modes as it did in its latest turn.
    tensors: Hashable
    modes: Hashable = None
    #: The call at which it waits.
    call: Call | None = None
    #: The pass that has served that call, and the node's row in it.
    answer: tuple[Pass, int] | None = None
    is_in_network: bool = False
    output: Any = None


class _InterleavedStep:
    """One batch. Whatever goes wrong with fusing, a step that has begun is finished, on the real network if need be."""

    def __init__(self, steps: Steps, forward: FusedForward, shared: SharedWrites) -> None:
        self._steps = steps
        self._forward = forward
        self._network = forward.network
        self._shared = shared
        #: What a step has overwritten in shared state before its call. It is undone while the other steps finish.
        self._overwritten: list[Any] = []
        self._undone = ExitStack()
        self._settings = self._network.settings()
        self._attributes = AttributeWatch(self._network.current())
        self._tables = tensor_tables(self._network.module)
        self._weights = [each for each in self._network.called.parameters() if each.requires_grad]
        self._size: int | None = None
        self._current: _Node | None = None
        self._passes: list[Pass] = []
        #: An error of the fused pass. It is ours unless the real network fails too.
        self._failure: Exception | None = None
        #: Why no more calls are to wait.
        self.refusal: NotFusable | None = None
        self.calls_network = False

    def run_group(self, slots: range) -> list[Any]:
        """Finish as many of the leading slots as make one group, and return their outputs."""
        nodes: dict[int, _Node] = {}
        waiting: list[_Node] = []

        def until_full() -> Iterator[int]:
            for slot in slots:
                yield slot
                if self.refusal is not None or len(waiting) == self._size:
                    return

        def begin(slot: int) -> None:
            nodes[slot] = node = _Node(slot, greenlet(partial(self._steps.forward, slot)), held_tensors(self._tables))
            node.task.gr_context = contextvars.copy_context()
            self._advance(node, nodes.values())
            if node.call is not None:
                waiting.append(node)
                self._size = self._size or self._trying(
                    self._forward.group_size, self._steps, node.call, self._settings
                )

        def resume(slot: int) -> None:
            if slot == waiting[0].slot:
                self._trying(self._serve, waiting)
            self._steps.resume(slot)
            self._advance(nodes[slot], nodes.values())

        try:
            self._take_turns(begin, until_full())
            while waiting:
                self._take_turns(resume, [node.slot for node in waiting])
                waiting = [node for node in waiting if node.call is not None]
        finally:
            for node in nodes.values():
                if node.task:
                    node.task.throw()
            self._undone.close()
        if self._failure is not None:
            raise self._failure
        while self._passes:
            self._passes.pop().backward()
        return [node.output for node in nodes.values()]

    def _take_turns(self, turn: Callable[[int], None], slots: Iterable[int]) -> None:
        steps = self._steps
        steps.nodes.each(turn, steps.name, slots=slots, moment=steps.moment, with_grads=steps.is_training)

    def _advance(self, node: _Node, group: Iterable[_Node]) -> None:
        """Let the step run until it waits or ends."""
        steps = self._steps
        self._current = node
        self._trying(self._shared.accept)
        with steps.precision(), self._network.intercepted(self._on_call):
            node.modes = torch_modes(steps.device.type)
            output = node.task.switch()
        # Its casts of this node's weights would outlive the block if the step has one of its own open.
        torch.clear_autocast_cache()
        if node.task.dead:
            node.output = steps.backward(output)
        if self._overwritten and any(each.call is not None for each in group):
            self._undone.enter_context(undone(self._overwritten))
        self._overwritten = []

    def _trying(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args) if self._failure is None else None
        except NotFusable as reason:
            self.refusal = self.refusal or reason
        except Exception as error:
            self.refusal = NotFusable("the network failed")
            self._failure = error
        return None

    def _serve(self, waiting: list[_Node]) -> None:
        if self.refusal is not None:
            return
        by_slot = {node.slot: node for node in waiting}
        calls = [replace(node.call) for node in waiting if node.call is not None]
        for done in self._forward.passes(self._steps, calls, self._settings, self._steps.nodes.tensors.stacks):
            self._passes.append(done)
            for row, call in enumerate(done.group.calls):
                by_slot[call.slot].answer = done, row

    # What follows runs inside the user's step, in place of the network's forward.

    def _on_call(self, real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        node = self._current
        steps = self._steps
        if node is None or node.is_in_network or getcurrent() is not node.task:
            return real(*args, **kwargs)
        self.calls_network = True
        run = partial(self._run_real, node, partial(real, *args, **kwargs))
        if self.refusal is not None or (call := self._trying(self._describe, node, args, kwargs)) is None:
            return run()
        if not self._trying(self._forward.is_screened, steps, call, self._settings):
            if self.refusal is not None:
                return run()
            result, effect = self._forward.screen(steps, call, self._settings, run)
            if effect is not None:
                self.refusal = effect
                return result
            del result
        answer = self._wait(node, call)
        if answer is None:
            return run()
        return result_for(*answer, self._weights, partial(self._differentiate, node, call))

    def _describe(self, node: _Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        device = self._steps.device
        if name := self._shared.written():
            self._overwritten = self._shared.overwritten()
            raise ChangesState(f"the step writes to `{name}`, which the nodes share, before it calls the network")
        if torch_modes(device.type) != node.modes:
            raise NotFusable("the step calls the network in another gradient or autocast mode, or checkpoints it")
        if torch.is_grad_enabled() and not self._steps.is_training:
            raise NotFusable("gradients are on during evaluation")
        tensors, structure = flatten((args, kwargs))
        if any(each.requires_grad for each in tensors):
            raise NotFusable("the network's input needs a gradient")
        if held_tensors(self._tables) != node.tensors:
            raise NotFusable("the step replaces, freezes or hooks weights or buffers before it calls the network")
        if self._attributes.differ_in(self._network.current()):
            raise NotFusable("the network's train mode or its attributes differ between nodes, or the step sets them")
        if not self._forward.insists and (place := open_block(sys._getframe())):
            raise NotFusable(f"the step calls the network inside a `with` or `finally` block of its own, at {place}")
        return Call(node.slot, tensors, structure, torch_state(device))

    def _wait(self, node: _Node, call: Call) -> tuple[Pass, int] | None:
        node.call = call
        node.answer = None
        of_numpy, of_python = numpy_state(), random.getstate()
        assert node.task.parent is not None
        node.task.parent.switch()
        answer = node.answer
        node.call = None
        node.answer = None
        state = call.random if answer is None else answer[0].group.calls[answer[1]].random
        assert state is not None
        set_torch_state(state, self._steps.device)
        set_numpy_state(of_numpy)
        random.setstate(of_python)
        return answer

    def _run_real(self, node: _Node, run: Callable[[], Any]) -> Any:
        node.is_in_network = True
        try:
            return run()
        except Exception:
            self._failure = None
            raise
        finally:
            node.is_in_network = False

    def _differentiate(self, node: _Node, call: Call, gradients: Gradients) -> Gradients | None:
        if node.task.dead:
            return None
        self.refusal = self.refusal or NotFusable("the step differentiates the network by itself")
        steps = self._steps
        return recomputed_gradients(
            self._network.called, call, steps.precision(), steps.device, self._weights, gradients
        )
