"""For a job of one process whose nodes are one model: BatchNorm on the joined batch, with no turns at all."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import nn
from typing_extensions import override

from litflock.strategies.gossip.execution.backend import Backend, Steps
from litflock.strategies.gossip.execution.errors import NotFusable
from litflock.strategies.gossip.execution.fused_forward import FusedForward
from litflock.strategies.gossip.execution.group import Call
from litflock.strategies.gossip.execution.network import Network
from litflock.strategies.gossip.execution.stacked import Stacked
from litflock.strategies.gossip.simulation.fusion.joined import Joined
from litflock.strategies.gossip.simulation.fusion.joint.backend import Joint


class StepsAtOnce:
    """See `AtOnce`. Of the `fused` back ends, it takes the kinds that finish all steps or none."""

    def __init__(self, module: nn.Module, fused: Sequence[Backend]) -> None:
        network = Network(module)
        self._joined = Joined(network)
        forward = _Unscreened(network, insists=True, methods=[self._joined])
        self._backends = [type(each)(forward) for each in fused if isinstance(each, Stacked | Joint)]

    def run(self, steps: Steps, note_sum: Callable[[int], None]) -> list[Any] | None:
        try:
            for backend in () if steps.obstacle() else self._backends:
                if outputs := [each for finished in backend.run(steps, steps.slots, None) for each in finished]:
                    for channels in self._joined.pooled:
                        note_sum(channels)
                    return outputs
        except NotFusable:
            self._backends = []
        return None


class _Unscreened(FusedForward):
    """Screening would normalize one node's batch by itself. The trace refuses a network that has effects."""

    @override
    def is_screened(self, steps: Steps, call: Call, settings: Hashable) -> bool:
        return True
