"""Some nodes' calls of the network, and the one forward and backward pass that serves them."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from litflock.strategies.gossip.execution.backend import Steps
from litflock.strategies.gossip.execution.errors import NotFusable
from litflock.strategies.gossip.execution.structure import Structure
from litflock.strategies.gossip.site.streams import set_torch_state, torch_state


@dataclass(eq=False)
class Call:
    """One node's call of the network."""

    slot: int
    tensors: list[Tensor]
    #: That of `(args, kwargs)`.
    structure: Structure
    #: Where the node's torch generators stand. None is the start of its stream for this step.
    random: list[Tensor] | None = None

    @property
    def signature(self) -> Hashable:
        """Calls with equal signatures can be stacked."""
        return self.structure, *((each.shape, each.dtype, each.device) for each in self.tensors)


def split_by(key: Callable[[Any], Hashable], items: Sequence[Any]) -> list[list[Any]]:
    parts: dict[Hashable, list[Any]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return list(parts.values())


def even_share(nodes: int, most: int) -> int:
    """The size of the fewest groups of at most `most` nodes, as equal as they can be."""
    return math.ceil(nodes / math.ceil(nodes / max(most, 1)))


class Group:
    """The weights and random streams of the nodes that make `calls`. Nothing of theirs changes before `finish`."""

    def __init__(self, steps: Steps, calls: Sequence[Call], stacks: Mapping[str, Tensor], prefix: str) -> None:
        self.steps = steps
        self.calls = calls
        tensors = steps.nodes.tensors
        self._slots = [call.slot for call in calls]
        self._span = range(self._slots[0], self._slots[-1] + 1)
        self._random = [call.random for call in calls]
        names = {
            name.removeprefix(prefix): first
            for name, first in tensors.layout.aliases.items()
            if name.startswith(prefix)
        }
        held_once = tensors.shared
        rows = {first: self._rows(stacks[first], first in held_once) for first in names.values()}
        self._leaves = {
            name: rows[name].detach().requires_grad_()
            for name, parameter in tensors.layout.exchanged.items()
            if steps.is_training and parameter.requires_grad and name in rows
        }
        rows.update(self._leaves)
        #: `[nodes, *shape]` for every parameter and buffer, by its name in the network.
        self.tensors = {name: rows[first] for name, first in names.items()}
        #: Those of them that the nodes do not hold in common.
        self.own = {name: rows[first] for name, first in names.items() if first not in held_once}
        #: Where the slots have gaps the rows are copies, which go back to the store at the end.
        self._copied = [
            (stacks[name], rows[name])
            for name in tensors.layout.buffers
            if len(self._span) > len(calls) and name in rows and name not in held_once
        ]

    def inputs(self, index: int) -> Tensor:
        """The nodes' tensors at this place of their calls, stacked."""
        first, *others = tensors = [call.tensors[index] for call in self.calls]
        # Nodes that are evaluated mostly read the same batch. On an accelerator, asking would make the host wait.
        if not self.steps.is_training and first.is_cpu and all(torch.equal(first, other) for other in others):
            return first.expand(len(tensors), *first.shape)
        return torch.stack(tensors)

    @contextmanager
    def random(self, row: int) -> Iterator[None]:
        """Inside, torch's generators are those of one node, and go on from where it left them."""
        nodes = self.steps.nodes
        if (state := self._random[row]) is None:
            nodes.seed(self._slots[row], self.steps.name, self.steps.moment)
        else:
            set_torch_state(state, self.steps.device)
        yield
        self._random[row] = torch_state(self.steps.device)

    def refuse_shared_writes(self) -> None:
        if names := self.steps.nodes.tensors.revert_shared_writes():
            raise NotFusable(f"the network's forward writes to {min(names)}, which the nodes held in common")

    def finish(self, outputs: list[Tensor], structure: Structure) -> "Pass":
        for call, state in zip(self.calls, self._random, strict=True):
            call.random = state
        for stack, rows in self._copied:
            torch._foreach_copy_([stack[slot] for slot in self._slots], rows.unbind())
        return Pass(self, outputs, structure)

    def backward(self, roots: Sequence[Tensor], gradients: Any, rows: Sequence[int], again: bool = False) -> None:
        """Add the gradients of the nodes in these `rows` to the store."""
        if not self._leaves:
            return
        with self.steps.fused_backward(roots[0]):
            found = torch.autograd.grad(roots, list(self._leaves.values()), gradients, again, allow_unused=True)
            by_name = {name: each for name, each in zip(self._leaves, found, strict=True) if each is not None}
            served = {self._slots[row]: row for row in rows}
            if idle := [slot for slot in self._span if slot not in served]:
                for name, stack in by_name.items():
                    zero = torch.zeros_like(stack[0])
                    by_name[name] = torch.stack([stack[served[s]] if s in served else zero for s in self._span])
            self.steps.nodes.tensors.add_gradients(self._span, by_name, idle)

    def _rows(self, stack: Tensor, is_shared: bool) -> Tensor:
        if is_shared or len(self._span) == len(self._slots):
            return stack[self._span.start : self._span.start + len(self._slots)]
        return torch.stack([stack[slot] for slot in self._slots])


GroupOf = Callable[[Sequence[Call]], Group]


@dataclass(eq=False)
class Pass:
    """A finished forward pass."""

    group: Group
    #: `[nodes, ...]` for each tensor of the network's result.
    outputs: list[Tensor]
    structure: Structure
    #: Cuts a node's part of an output to its own length, given the row, the output's place and the part.
    unpad: Callable[[int, int, Tensor], Tensor] = lambda row, place, part: part
    #: What each row's own backward pass has found for its parts of the outputs, by their places.
    gradients: dict[int, dict[int, Tensor]] = field(default_factory=dict)

    def parts(self, row: int) -> list[Tensor]:
        return [self.unpad(row, place, output.detach()[row]) for place, output in enumerate(self.outputs)]

    def backward(self) -> None:
        # A weight that only an unused output depends on must get no gradient, not one of zero.
        parties = split_by(lambda row: tuple(self.gradients[row]), [row for row, own in self.gradients.items() if own])
        for rows in parties:
            places = list(self.gradients[rows[0]])
            stacked = [self._stacked_gradient(place, rows) for place in places]
            self.group.backward([self.outputs[place] for place in places], stacked, rows, rows is not parties[-1])

    def _stacked_gradient(self, place: int, rows: list[int]) -> Tensor:
        output = self.outputs[place]
        parts = [self.gradients[row].pop(place) for row in rows]
        if len(rows) == len(output) and all(part.shape == output.shape[1:] for part in parts):
            return torch.stack(parts)
        stacked = output.new_zeros(output.shape)
        for row, part in zip(rows, parts, strict=True):
            self.unpad(row, place, stacked[row]).copy_(part)
        return stacked
