"""One batch in lockstep: each node's own step runs until it needs the others, and goes on once they have come."""

import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from greenlet import getcurrent, greenlet
from torch import Tensor
from torch.overrides import handle_torch_function

from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.execution.backend import Steps
from litflock.strategies.gossip.execution.lockstep.ambient import Ambient, Surroundings
from litflock.strategies.gossip.execution.lockstep.batch_norm import BatchNormCall
from litflock.strategies.gossip.execution.lockstep.joining import call_joined
from litflock.strategies.gossip.execution.lockstep.personal import StandIns
from litflock.strategies.gossip.execution.lockstep.sums import Differentiation, Stage, Sums
from litflock.strategies.gossip.net.meetings import Topic
from litflock.strategies.gossip.site.streams import set_torch_state, torch_state
from litflock.strategies.gossip.site.torch_internals import stacked_modes

#: It concerns this process alone, and is served before any topic that needs a meeting.
_NETWORK: Topic = (-1,)
CHECKPOINTING = (
    "A BatchNorm layer in training mode runs under gradient checkpointing, torch.func or a like mode, where the nodes "
    "cannot pool its statistics. Keep the layer outside of that, or use the rule 'auto:hops=1'."
)


class Host(Protocol):
    """What lasts from one batch to the next."""

    surroundings: Surroundings

    def topic_of(self, call: BatchNormCall) -> Topic:
        """The same on every process."""

    def count_sums(self, channels: int) -> None:
        """A layer's statistics are being pooled."""

    def may_wait(self) -> bool:
        """Whether the network, as the node whose turn it is has it, can stand for every node's."""

    def may_join(self, inputs: list[Tensor]) -> bool:
        """Whether one call of the network can serve these nodes' calls."""

    def begin_turn(self, slot: int) -> None:
        """A step is about to run, or to go on."""

    def suspend(self) -> Callable[[], None]:
        """The step has to wait. Returns the call that gives it back what the other steps may overwrite."""


@dataclass(eq=False)
class _Node:
    slot: int
    task: greenlet
    #: What it waits for, with what it has brought, and what it needs to go on.
    topic: Topic | None = None
    request: Any = None
    ambient: Ambient = field(init=False)
    give_back: Callable[[], None] = field(init=False)
    output: Any = None


class LockstepBatch:
    """`pool` sums the gradient over all nodes after each backward pass, if that is wanted."""

    def __init__(self, host: Host, steps: Steps, sums: Sums, pool: Callable[[], None] | None) -> None:
        self._host = host
        self._steps = steps
        self._sums = sums
        self._pool = pool
        self._stand_ins = StandIns(steps.nodes)
        self._surroundings = host.surroundings
        self._modes = stacked_modes()
        self._current: _Node | None = None
        #: The slots whose steps have returned, so that a backward pass is no longer their own code's.
        self._returned: set[int] = set()
        #: Whether one call of the network has served all nodes.
        self.has_joined = False

    def run(self) -> list[Any]:
        """Each slot's output. Every process must call it, while the nodes take turns."""
        steps, start = self._steps, self._surroundings.capture()
        nodes = [_Node(slot, greenlet(partial(self._whole_step, slot))) for slot in steps.slots]
        try:
            for node in nodes:
                node.task.gr_context = contextvars.copy_context()
                self._host.begin_turn(node.slot)
                self._surroundings.restore(start)
                steps.nodes.seed(node.slot, steps.name, steps.moment)
                self._switch_to(node)
            while self._serve_next([node for node in nodes if node.topic is not None]):
                pass
        finally:
            for node in nodes:
                if node.task:
                    node.task.throw()
            self._surroundings.restore_modes(start)
        return [node.output for node in nodes]

    def _serve_next(self, waiting: list[_Node]) -> bool:
        """Returns whether any process has more to do."""
        topic = min((node.topic for node in waiting if node.topic), default=(Stage.END,))
        due = [node for node in waiting if node.topic == topic]
        if topic == _NETWORK:
            answers = self._call_network(due)
        elif topic[0] == Stage.SUM:
            self._surroundings.restore_modes(due[0].ambient)
            self._host.count_sums(topic[-1])
            total = self._sums.over_processes(torch.stack([node.request for node in due]).sum(0), topic)
            answers = {node.slot: total for node in due}
        else:
            served = self._sums.attend(topic)
            if served == (Stage.END,):
                return False
            due = due if served == topic else []
            answers = self._differentiate(due) if due else {}
            if served == (Stage.BACKWARD,) and self._pool is not None:
                self._sums.wait_for((Stage.POOLING,))
                self._pool()
        for node in due:
            self._host.begin_turn(node.slot)
            self._surroundings.restore(node.ambient)
            node.give_back()
            self._switch_to(node, answers.get(node.slot))
        return True

    def _switch_to(self, node: _Node, *answer: Any) -> None:
        self._current = node
        node.topic = node.request = None
        node.output = node.task.switch(*answer)
        self._current = None
        if not node.task.dead:
            node.ambient = self._surroundings.capture()
            node.give_back = self._host.suspend()

    def _act_as(self, node: _Node) -> None:
        self._steps.nodes.begin_turn(node.slot)
        self._surroundings.restore(node.ambient)

    def _differentiate(self, due: list[_Node]) -> dict[int, Any]:
        self._act_as(due[0])
        self._stand_ins.before_backward()
        calls = {node.slot: node.request for node in due}
        if due[0].topic == (Stage.GRAD,):
            return self._sums.grad(calls)
        if self._pool is not None or not self._returned.issuperset(calls):
            # Each node's code goes on, and may change the gradient.
            self._steps.nodes.tensors.split_gradients()
        self._sums.backward(calls)
        self._stand_ins.collect_gradients(self._sums.shares)
        return {}

    # The network, on the nodes' joined batches

    def _call_network(self, due: list[_Node]) -> dict[int, Any]:
        """With no answer, a node makes its own call."""
        self._act_as(due[0])
        inputs = [node.request[1] for node in due]
        if any(node.ambient != due[0].ambient for node in due) or not self._host.may_join(inputs):
            return {}
        shares = [self._sums.shares[node.slot] for node in due]
        is_whole_job = self._steps.nodes.channel.size == 1
        joined = call_joined(
            due[0].request[0],
            inputs,
            shares,
            random_of=lambda row: self._random_of(due[row]),
            note_sum=self._host.count_sums,
            add_up=None if is_whole_job else self._add_up,
        )
        self.has_joined = True
        return dict(zip((node.slot for node in due), self._sums.split(joined, list(map(len, inputs))), strict=True))

    def _add_up(self, call: BatchNormCall, part: Tensor) -> Tensor:
        return self._sums.over_processes(part, self._host.topic_of(call))

    @contextmanager
    def _random_of(self, node: _Node) -> Iterator[None]:
        set_torch_state(node.ambient.of_torch, self._steps.device)
        yield
        node.ambient.of_torch = torch_state(self._steps.device)

    # What follows runs inside the user's step

    def _whole_step(self, slot: int) -> Any:
        handlers: dict[Any, Callable[..., Any]] = {
            _network_call: self._on_network,
            F.batch_norm: self._on_batch_norm,
            torch.autograd.grad: self._on_grad,
            torch.autograd.backward: self._on_backward,
            Tensor.backward: self._on_backward,
        }
        with self._stand_ins.mode_for(slot, handlers):
            with self._steps.precision():
                output = self._steps.forward(slot)
            self._returned.add(slot)
            return self._steps.backward(output)

    def on_call(self, real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """In place of the network's forward."""
        if self._is_in_step() and not kwargs and len(args) == 1 and isinstance(args[0], Tensor):
            # By way of the mode, which torch sets aside for as long as the step waits.
            joined = handle_torch_function(_network_call, args, real, *args)
            if joined is not None:
                return joined
        return real(*args, **kwargs)

    def _on_network(self, _: Any, network: Callable[..., Any], inputs: Tensor) -> Tensor | None:
        may_wait = stacked_modes() == self._modes and self._host.may_wait()
        return self._wait(_NETWORK, (network, inputs)) if may_wait else None

    def _on_batch_norm(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
        call = BatchNormCall(*args, **kwargs)
        if not call.training or self._current is None or self._stand_ins.is_personal(call):
            return real(*args, **kwargs)
        return call.pooled(self._sums.shares[self._current.slot], partial(self._wait, self._host.topic_of(call)))

    def _on_backward(self, real: Callable[..., Any], outputs: Any, **options: Any) -> None:
        seeds = options.pop("gradient" if real is Tensor.backward else "grad_tensors")
        self._wait((Stage.BACKWARD,), Differentiation.of(outputs, seeds, **options))

    def _on_grad(self, real: Callable[..., Any], outputs: Any, inputs: Any, **options: Any) -> Any:
        if not self._sums.are_joined or stacked_modes() != self._modes:
            return real(outputs, inputs, **options)
        return self._wait((Stage.GRAD,), Differentiation.of(outputs, options.pop("grad_outputs"), inputs, **options))

    def _is_in_step(self) -> bool:
        return self._current is not None and getcurrent() is self._current.task

    def _wait(self, topic: Topic, request: Any) -> Any:
        node = self._current
        if node is None or node.task.parent is None or not self._is_in_step() or stacked_modes() != self._modes:
            raise UnsupportedError(CHECKPOINTING if topic[0] == Stage.SUM else _BACKWARD_IN_A_MODE)
        node.topic = topic
        node.request = request
        return node.task.parent.switch()


_BACKWARD_IN_A_MODE = (
    "A backward pass runs under hooks on saved tensors or a like mode, where the nodes cannot share it. Call it "
    "outside of that block, or use the rule 'auto:hops=1'."
)


def _network_call(network: Callable[..., Any], inputs: Tensor) -> None:
    """The name by which the mode knows a call of the network."""
