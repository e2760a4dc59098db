"""The places where the nodes' graphs join, and the backward pass that serves them all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.net.meetings import Meetings, Topic
from litflock.strategies.gossip.site.nodes import Nodes


class Stage(IntEnum):
    """The start of a topic. What a process cannot go on without comes first."""

    SUM_GOING_BACK = 0
    SUM = 1
    GRAD = 2
    BACKWARD = 3
    POOLING = 4
    END = 5


@dataclass(kw_only=True)
class Differentiation:
    """One node's call of `backward` or of `torch.autograd.grad`."""

    outputs: Sequence[Tensor]
    seeds: Sequence[Tensor | None]
    inputs: Sequence[Tensor]
    options: dict[str, Any]

    @classmethod
    def of(cls, outputs: Any, seeds: Any, inputs: Any = None, **options: Any) -> "Differentiation":
        outputs = _as_list(outputs)
        seeds = _as_list(seeds) or [None] * len(outputs)
        return cls(outputs=outputs, seeds=seeds, inputs=_as_list(inputs), options=options)


class Sums:
    """For one batch.

    Args:
        shares: How much each slot counts in the whole job's loss.
        around_backward: Gives the context in which a backward pass runs.
    """

    def __init__(
        self, nodes: Nodes, shares: Sequence[float], around_backward: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._around_backward = around_backward
        self.shares = shares
        self._nodes = nodes
        self.replicas = nodes.channel.replicas
        self._meetings = Meetings(nodes.sums)
        #: Whether some node's graph depends on another's.
        self.are_joined = False
        self._is_differentiating = False

    def attend(self, topic: Topic) -> Topic:
        with self._between_turns():
            return self._meetings.attend(topic)[0]

    def wait_for(self, topic: Topic, part: Tensor | None = None) -> list[Tensor]:
        with self._between_turns():
            return self._meetings.wait_for(topic, part)

    def over_processes(self, part: Tensor, topic: Topic) -> Tensor:
        self.are_joined = True
        return _Sum.apply(part, self, topic)

    def split(self, joined: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        """Each node's rows of a result, which it may change in place."""
        self.are_joined = True
        return _Split.apply(joined, self, sizes)

    def backward(self, calls: dict[int, Differentiation]) -> None:
        """Add to the slots' gradients what makes their weighted mean over the job that of the pooled loss."""
        tensors = self._nodes.tensors
        outputs, seeds, inputs, options = self._as_one(calls)
        with self._differentiating():
            torch.autograd.backward(outputs, seeds, inputs=inputs or None, **options)
        gradients = {}
        for name, parameter in tensors.layout.exchanged.items():
            if parameter.grad is not None:
                gradients[name] = parameter.grad.detach() / sum(self.shares)
                parameter.grad = None
        tensors.add_mean_gradient(gradients)

    def grad(self, calls: dict[int, Differentiation]) -> dict[int, tuple[Tensor | None, ...]]:
        """Each slot gets the gradient of its own tensors on its own scale, and the pooled one of a parameter."""
        outputs, seeds, inputs, options = self._as_one(calls)
        with self._differentiating():
            found = dict(zip(inputs, torch.autograd.grad(outputs, inputs, seeds, **options), strict=True))
        layout = self._nodes.tensors.layout
        pooled = {
            parameter: self.over_processes(gradient / self.replicas, (Stage.SUM, -1, start))
            for parameter, start in layout.starts.items()
            if (gradient := found.get(parameter)) is not None
        }

        def result(tensor: Tensor, slot: int) -> Tensor | None:
            if tensor in pooled:
                return pooled[tensor].clone()
            return None if (gradient := found[tensor]) is None else gradient / self.shares[slot]

        return {slot: tuple(result(each, slot) for each in call.inputs) for slot, call in calls.items()}

    def refuse_lone_backward(self) -> None:
        if not self._is_differentiating:
            raise UnsupportedError(
                "A node differentiated through pooled BatchNorm where the others could not take part, as in a hook "
                "or another thread. Do it in training_step, or use 'auto:hops=1', where each node has its own pass."
            )

    @property
    def latest_meeting(self) -> int:
        return self._meetings.count

    def _as_one(self, calls: dict[int, Differentiation]) -> tuple[list[Tensor], Any, list[Tensor], dict[str, Any]]:
        with torch.enable_grad():
            outputs = [each * self.shares[slot] for slot, call in calls.items() for each in call.outputs]
        seeds = [each for call in calls.values() for each in call.seeds]
        inputs = list(dict.fromkeys(each for call in calls.values() for each in call.inputs))
        return outputs, seeds, inputs, next(iter(calls.values())).options

    @contextmanager
    def _differentiating(self) -> Iterator[None]:
        self._is_differentiating = True
        try:
            with self._around_backward():
                yield
        finally:
            self._is_differentiating = False

    @contextmanager
    def _between_turns(self) -> Iterator[None]:
        """A node's turn has no process group."""
        active, self._nodes.active = self._nodes.active, None
        try:
            yield
        finally:
            self._nodes.active = active


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, sums: Sums, topic: Topic) -> Tensor:
        total = torch.stack(sums.wait_for(topic, part)).sum(0)
        ctx.sums = sums
        # Autograd undoes the latest operation first.
        ctx.topic = Stage.SUM_GOING_BACK, -sums.latest_meeting
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.sums.refuse_lone_backward()
        # A site's devices each have a loss of their own, and their gradients are averaged later.
        devices = ctx.sums.replicas
        return _Sum.apply(gradient / devices, ctx.sums, ctx.topic) * devices, None, None


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, sums: Sums, sizes: list[int]) -> tuple[Tensor, ...]:
        ctx.sums = sums
        return tuple(part.clone() for part in joined.split(sizes))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        ctx.sums.refuse_lone_backward()
        return torch.cat(gradients), None, None


def _as_list(tensors: Any) -> list[Any]:
    if isinstance(tensors, dict):
        return list(tensors.values())
    return [] if tensors is None else [tensors] if isinstance(tensors, Tensor) else list(tensors)
