"""The network's forward pass for many nodes at once, by the first method that can do it."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from litflock.strategies.gossip.execution.backend import Steps
from litflock.strategies.gossip.execution.effects import watched_call
from litflock.strategies.gossip.execution.errors import NotFusable
from litflock.strategies.gossip.execution.fx.method import FxMethod
from litflock.strategies.gossip.execution.group import Call, Group, GroupOf, Pass
from litflock.strategies.gossip.execution.memory import reuse_freed_memory
from litflock.strategies.gossip.execution.network import Network
from litflock.strategies.gossip.execution.settings import Memo


class Method(Protocol):
    """A way to run many copies of a network as one. Either call may raise `NotFusable`."""

    name: str
    #: Whether it takes only networks that fx can follow, which make one tensor of one tensor.
    is_traced: bool

    def group_size(self, call: Call, nodes: int, settings: Hashable, group_of: GroupOf) -> int:
        """For how many of `nodes` to wait that make such a call, or 0 where the loop is faster."""

    def passes(self, calls: Sequence[Call], settings: Hashable, group_of: GroupOf) -> Iterator[Pass]:
        """Serve the calls, in as few passes as it can. It may leave out one that has no like among the others."""


class FusedForward:
    """Tries the `methods` in their order, and by default only fx. One that refuses a step stays out."""

    def __init__(self, network: Network, insists: bool, methods: Sequence[Method] = ()) -> None:
        self.network = network
        self.insists = insists
        self._methods = methods or [FxMethod(network)]
        self._refusals: dict[tuple[str, str], str] = {}
        self._harmless: Memo[bool] = Memo()
        #: The method of each step's latest pass, by the name of the step.
        self.used: dict[str, str] = {}

    def is_screened(self, steps: Steps, call: Call, settings: Hashable) -> bool:
        return bool(self._harmless.get((settings, steps.is_training, call.structure)))

    def screen(
        self, steps: Steps, call: Call, settings: Hashable, run: Callable[[], Any]
    ) -> tuple[Any, NotFusable | None]:
        """Make a node's call for real, to see whether the network does more than compute its result.

        If it does, this returns the result and that effect, which has then happened once, as it should. If it does
        not, the call leaves no trace.
        """
        result, effect = watched_call(run, self.network, call.tensors, steps.device, not self.insists)
        if effect is None:
            self._harmless.put((settings, steps.is_training, call.structure), True)
        return result, effect

    def _method(self, steps: Steps) -> Method:
        for method in self._methods:
            if (steps.name, method.name) not in self._refusals:
                return method
        raise NotFusable(self._refusals[steps.name, self._methods[-1].name])

    def group_size(self, steps: Steps, call: Call, settings: Hashable) -> int:
        while True:
            method = self._method(steps)
            try:
                with steps.precision():
                    size = method.group_size(
                        call, len(steps.slots), settings, self._group_of(steps, steps.nodes.tensors.stacks)
                    )
            except NotFusable as reason:
                self._refusals[steps.name, method.name] = str(reason)
                continue
            if not size and not self.insists:
                raise NotFusable("the loop is faster for a network and batch of this size")
            return size or len(steps.slots)

    def passes(
        self, steps: Steps, calls: Sequence[Call], settings: Hashable, stacks: Mapping[str, Tensor]
    ) -> Iterator[Pass]:
        """As `Method.passes`, with the nodes' tensors taken from `stacks`."""
        while calls:
            method = self._method(steps)
            for done in self._passes_by(method, steps, calls, settings, stacks):
                calls = [call for call in calls if call not in done.group.calls]
                yield done
            if method is self._method(steps):
                return

    def traced_pass(
        self, steps: Steps, calls: Sequence[Call], settings: Hashable, stacks: Mapping[str, Tensor]
    ) -> Pass | None:
        """One pass with one tensor as its result, for calls that are alike. None if that is not to be had from fx."""
        method = self._method(steps)
        passes = list(self._passes_by(method, steps, calls, settings, stacks)) if method.is_traced else []
        return passes[0] if passes else None

    def _group_of(self, steps: Steps, stacks: Mapping[str, Tensor]) -> GroupOf:
        return partial(Group, steps, stacks=stacks, prefix=self.network.prefix)

    def _passes_by(
        self, method: Method, steps: Steps, calls: Sequence[Call], settings: Hashable, stacks: Mapping[str, Tensor]
    ) -> Iterator[Pass]:
        if steps.device.type == "cpu":
            reuse_freed_memory()
        try:
            with steps.precision():
                for done in method.passes(calls, settings, self._group_of(steps, stacks)):
                    self.used[steps.name] = method.name
                    yield done
        except torch.OutOfMemoryError:
            raise NotFusable("the fused pass ran out of memory") from None
        except NotFusable as reason:
            self._refusals[steps.name, method.name] = str(reason)
