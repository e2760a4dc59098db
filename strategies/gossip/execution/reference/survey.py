"""Watches the first batches, to find where the reference can enter the network and what it must look like."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.modules.batchnorm import _BatchNorm

from litflock.strategies.gossip.execution.reference.noise import Moments

#: A site tells nothing about fewer different samples than this, since their moments would give them away.
FEWEST_SAMPLES = 8


@dataclass
class Inputs:
    """One node's, to one part of the network."""

    moments: Moments
    #: A number for each sample, which tells a repeated one from a new one.
    marks: set[float]


@dataclass(eq=False)
class _Call:
    name: str
    #: None unless rows of noise could join it.
    batch: Tensor | None
    #: The BatchNorm layers that it has reached, each with its input's shape and the call that it was reached through.
    reached: list[tuple[str, torch.Size, "_Call | None"]] = field(default_factory=list)


class Survey:
    """Meanwhile a new layer normalizes by its node's batch, and a trained one by its running statistics.

    Args:
        node: Gives the node whose turn it is.
    """

    def __init__(self, module: nn.Module, trained: set[str], node: Callable[[], int]) -> None:
        self._module = module
        self._trained = trained
        self._node = node
        self._open: list[_Call] = []
        self._calls: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {}
        #: By the entrance's name and the node.
        self.inputs: dict[str, dict[int, Inputs]] = {}
        #: By name: its entrance, its rows for each sample, and a channel's values in a row.
        self.layers: dict[str, tuple[str, int, int]] = {}
        self.obstacle: str | None = None
        #: Whether the latest batch has brought new samples to a node that still has too few.
        self.wants_more = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        watched = {
            name: part
            for name, part in self._module.named_modules()
            if any(map(is_norm, part.modules()))
            if "forward" not in vars(part) and not isinstance(part, ScriptModule)
        }
        self.wants_more = False
        try:
            for name, part in watched.items():
                vars(part)["forward"] = partial(self._on_call, name, part)
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            for part in watched.values():
                del vars(part)["forward"]

    def call_of(self, entrance: str) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """The arguments of one of its calls, with a batch of no rows."""
        return self._calls.get(entrance)

    def _on_call(self, name: str, part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = _Call(name, args[0].detach().clone() if _takes_rows(args, kwargs) else None)
        mode = part.training
        if mode and is_norm(part):
            shape = next(iter((*args, *kwargs.values()))).shape
            chain = [*self._open, call]
            for outer, inner in zip(chain, [*chain[1:], None], strict=True):
                outer.reached.append((name, shape, inner))
            if name in self._trained or shape.numel() == shape[1]:
                part.training = False
        self._open.append(call)
        try:
            result = type(part).forward(part, *args, **kwargs)
        finally:
            self._open.pop()
            if is_norm(part):
                part.training = mode
        if call.batch is not None and any(each.shape[:1] != call.batch.shape[:1] for each in tensors_in(result)):
            call.batch = None
        if call.batch is not None and call.reached:
            self._calls[name] = (call.batch[:0].clone(), *args[1:]), kwargs
        if not self._open:
            self._enter_at(call)
        return result

    def _enter_at(self, call: _Call) -> None:
        """The outermost call that can take the rows, so that they have come through all that the samples have."""
        inner = list(dict.fromkeys(through for _, _, through in call.reached))
        # The fused path calls the network, and not the LightningModule around it.
        is_shell = not call.name and len(inner) == 1 and inner[0] is not None and inner[0].batch is not None
        if inner and call.batch is not None and not is_shell:
            self._note(call, call.batch)
        elif None in inner:
            self.obstacle = (
                f"no module around {call.name} is called with just one batch of floats that needs no gradient, and "
                "returns a row for each sample. Put the layers from the input up to this one into one such module"
            )
        else:
            for each in inner:
                self._enter_at(each)  # type: ignore[arg-type]

    def _note(self, call: _Call, batch: Tensor) -> None:
        for name, shape, _ in call.reached:
            each, rest = divmod(shape[0], len(batch))
            layer = call.name, each, shape[2:].numel()
            if rest or self.layers.setdefault(name, layer)[:2] != layer[:2]:
                self.obstacle = (
                    f"{name} does not always get the same rows of one module's batch. Give each use its own layer"
                )
        marks = set(batch.reshape(len(batch), -1).cpu().double().sin().cumsum(1).sum(1).tolist())
        by_node, node = self.inputs.setdefault(call.name, {}), self._node()
        before = by_node.get(node)
        if before is not None and before.moments.total.shape != batch.shape[1:2]:
            self.obstacle = f"the inputs of {call.name or 'the module'} differ in their channels. Give each its own"
            return
        moments = Moments.of(batch)
        by_node[node] = Inputs(before.moments + moments, before.marks | marks) if before else Inputs(moments, marks)
        self.wants_more |= len(before.marks if before else ()) < len(by_node[node].marks) < FEWEST_SAMPLES


def is_norm(layer: nn.Module) -> bool:
    return isinstance(layer, _BatchNorm)


def _takes_rows(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not args or type(batch := args[0]) is not Tensor or batch.layout is not torch.strided or batch.is_nested:
        return False
    is_batch = batch.is_floating_point() and batch.dim() > 1 and batch.numel() > 0 and not batch.requires_grad
    return is_batch and not tensors_in([args[1:], kwargs])


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    apply_to_collection(value, Tensor, lambda each: found.append(each) or each, allow_frozen=True)  # type: ignore[func-returns-value]
    return found
