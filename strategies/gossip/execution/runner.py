"""Which back end computes a step."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from litflock.common.errors import UsageError
from litflock.strategies.gossip.execution.backend import Backend, Loop, Steps
from litflock.strategies.gossip.execution.errors import ChangesState, NotFusable
from litflock.strategies.gossip.execution.fused_forward import FusedForward


class StepRunner:
    """Fuses each kind of step for as long as that equals the loop, and says why when it stops.

    Args:
        fused: The back ends to offer a step to before the loop, in this order.
        forward: What they run the network through.
        reasons: Why the loop runs instead, by the name of the step. It is filled in here.
        announce: Shows the user a line.
    """

    def __init__(
        self, fused: Sequence[Backend], forward: FusedForward, reasons: dict[str, str], announce: Callable[[str], None]
    ) -> None:
        self.fused = fused
        self._insists = forward.insists
        self._announce = announce
        #: The steps that have had their one batch in the loop, for the network to settle.
        self._has_changed_state: set[str] = set()
        #: How the steps that run fused do so, "fx" or "vmap", by the name of the step.
        self.used = forward.used
        self.reasons = reasons

    def run(self, steps: Steps, point: Tensor | None = None) -> list[Any]:
        """Each slot's output, with the trained weights at `point` [nodes, D] if that is given."""
        outputs: list[Any] = []

        def offer(backend: Backend) -> None:
            if rest := steps.slots[len(outputs) :]:
                for finished in backend.run(steps, rest, point):
                    outputs.extend(finished)

        if self.fused and steps.name not in self.reasons:
            try:
                if obstacle := steps.obstacle():
                    raise NotFusable(obstacle)
                for backend in self.fused:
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
        if reason not in self.reasons.values():
            self._announce(f"Gossip runs {step} node by node, and not fused, because {reason}.")
        self.reasons[step] = reason
        self.used.pop(step, None)
