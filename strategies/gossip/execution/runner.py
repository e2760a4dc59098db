"""Which back end computes a step."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from litflock.common.errors import UsageError
from litflock.strategies.gossip.execution.backend import Backend, Loop, Steps
from litflock.strategies.gossip.execution.errors import ChangesState, NotFusable
from litflock.strategies.gossip.execution.fused_forward import FusedForward
from litflock.strategies.gossip.execution.network import Network
from litflock.strategies.gossip.execution.stacked import Stacked
from litflock.strategies.gossip.simulation.fusion.interleaved import Interleaved
from litflock.strategies.gossip.simulation.fusion.joint.backend import Joint
from litflock.strategies.gossip.site.nodes import Nodes


class StepRunner:
    """Fuses each kind of step for as long as that equals the loop, and says why when it stops.

    Args:
        module: The user's module.
        nodes: The nodes of this process.
        fuse: True to raise where a step cannot be fused, False never to fuse, and None to fuse where it pays.
        stacked_network: The network of a module that has a `stacked_training_step`.
        needs_turns: Whether each node must run the backward pass of its own loss.
        announce: Shows the user a line.
    """

    def __init__(
        self,
        module: nn.Module,
        nodes: Nodes,
        fuse: bool | None,
        stacked_network: nn.Module | None,
        needs_turns: bool,
        announce: Callable[[str], None],
    ) -> None:
        self._insists, self._announce = fuse is True, announce
        # A node alone gains only the tuned kernels, which does not pay for suspending its step.
        self._is_alone = fuse is None and nodes.count == 1
        network = Network(module)
        forward = FusedForward(network, self._insists)
        self._fused: list[Backend] = []
        if fuse is not False and not needs_turns and stacked_network is network.called:
            self._fused.append(Stacked(forward))
        if fuse is not False and not self._is_alone:
            self._fused += [Interleaved(forward)] if needs_turns else [Joint(forward), Interleaved(forward)]
        #: The steps that have had their one batch in the loop, for the network to settle.
        self._has_changed_state: set[str] = set()
        #: How the steps that run fused do so, "fx" or "vmap", by the name of the step.
        self.used = forward.used
        #: Why the loop runs instead, by the name of the step.
        self.reasons = nodes.not_fused

    def run(self, steps: Steps, point: Tensor | None = None) -> list[Any]:
        """Each slot's output, with the trained weights at `point` [nodes, D] if that is given."""
        outputs: list[Any] = []

        def offer(backend: Backend) -> None:
            if rest := steps.slots[len(outputs) :]:
                for finished in backend.run(steps, rest, point):
                    outputs.extend(finished)

        if self._fused and steps.name not in self.reasons:
            try:
                if obstacle := steps.obstacle():
                    raise NotFusable(obstacle)
                for backend in self._fused:
                    offer(backend)
            except NotFusable as reason:
                if isinstance(reason, ChangesState) and steps.name not in self._has_changed_state:
                    self._has_changed_state.add(steps.name)
                else:
                    self._give_up(steps.name, str(reason))
        offer(Loop())
        return outputs

    def _give_up(self, step: str, reason: str) -> None:
        if self._insists:
            raise UsageError(f"The nodes cannot be fused, because {reason}. Use fuse='auto'.") from None
        if not self._is_alone and reason not in self.reasons.values():
            self._announce(f"Gossip runs {step} node by node, and not fused, because {reason}.")
        self.reasons[step] = reason
        self.used.pop(step, None)
