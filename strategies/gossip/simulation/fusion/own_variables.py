"""For steps that must wait for each other: each finds in a shared variable what it wrote there itself."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial

from torch import nn

from litflock.strategies.gossip.simulation.fusion.shared_variables import shared_variables
from litflock.strategies.gossip.simulation.fusion.shared_writes import SharedWrites
from litflock.strategies.gossip.site.nodes import Nodes


class VariablesByNode:
    """See `OwnVariables`."""

    def __init__(self, module: nn.Module, nodes: Nodes) -> None:
        self._module = module
        self._nodes = nodes
        self._rewrites: dict[int, list[Callable[[], None]]] = defaultdict(list)
        self._slot = 0

    def begin(self, slot: int) -> None:
        self._slot = slot
        for rewrite in self._rewrites[slot]:
            rewrite()
        self._writes.accept()

    def suspend(self) -> None:
        self._rewrites[self._slot] += [partial(write, read()) for read, write, _ in self._writes.overwritten()]

    def forget(self) -> None:
        self._rewrites.clear()

    @cached_property
    def _writes(self) -> SharedWrites:
        keeps = self._nodes.attributes.keeps
        return SharedWrites(shared_variables(self._module, "training_step", keeps), keeps, insists=True)
