"""The protocol for computing a step, and its plainest back end: the loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from litflock.strategies.gossip.site.nodes import Nodes


class Steps(Protocol):
    """One batch's training, validation or test step, for every slot. The adapter supplies it."""

    nodes: Nodes
    device: torch.device
    name: str
    is_training: bool
    slots: range
    batches: Sequence[Any]
    #: Tells this batch's random numbers from those of the evaluation's other batches.
    moment: object

    def precision(self) -> AbstractContextManager[Any]:
        """The context in which a forward pass runs."""

    def forward(self, slot: int) -> Any:
        """The user's step, for the slot whose turn it is."""

    def resume(self, slot: int) -> None:
        """Other slots have had turns since this one's `forward` began."""

    def suspend(self) -> Callable[[], None]:
        """The slot's step has to wait. Returns the call that sets the Trainer's counters back to where it left them."""

    def backward(self, output: Any) -> Any:
        """The slot's backward pass, where there is one. Returns what the Trainer is to see of `output`."""

    def stacked_loss(self, slots: range, outputs: Tensor) -> tuple[Tensor, list[Any]]:
        """For a module with a stacked step: the one number to differentiate, and each slot's output."""

    def joint_loss(self, output: Any) -> Tensor | None:
        """What to differentiate, given what the step has returned for many slots at once."""

    def conclude(self, slot: int, output: Any, logs: Sequence[Any]) -> Any:
        """Log a slot's part of such a step, from the `(args, kwargs)` in `logs`. Returns what `backward` would."""

    def fused_backward(self, root: Tensor) -> AbstractContextManager[Any]:
        """Tells those who time the backward pass of one that serves many slots."""

    def obstacle(self) -> str | None:
        """What in the Trainer or the module forbids fusing this step, if anything."""


class Backend(Protocol):
    def run(self, steps: Steps, slots: range, point: Tensor | None) -> Iterator[list[Any]]:
        """Compute the leading `slots`, or all, and yield their outputs in order. The gradients go to the store.

        A slot is either finished and yielded, or left untouched for the next back end. `NotFusable` says that this
        one is not to be asked again. The trained weights count as `point` [nodes, D], if that is given.
        """


class Loop:
    """The user's own step, once per node. It takes everything, and it defines the right result."""

    def run(self, steps: Steps, slots: range, point: Tensor | None) -> Iterator[list[Any]]:
        with steps.nodes.moved_to(point):
            yield steps.nodes.each(
                lambda slot: whole_step(steps, slot),
                steps.name,
                slots=slots,
                moment=steps.moment,
                with_grads=steps.is_training,
            )


def whole_step(steps: Steps, slot: int) -> Any:
    with steps.precision():
        output = steps.forward(slot)
    return steps.backward(output)
