"""For the back ends that give the nodes no turns: the one real call that shows whether the network has effects."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from litflock.strategies.gossip.execution.backend import Steps, whole_step
from litflock.strategies.gossip.execution.errors import NotFusable
from litflock.strategies.gossip.execution.fused_forward import FusedForward
from litflock.strategies.gossip.execution.group import Call
from litflock.strategies.gossip.execution.structure import flatten


def screen_first(
    forward: FusedForward, steps: Steps, call: Call, settings: Hashable, point: Tensor | None
) -> Iterator[list[Any]]:
    """Begin the first node's own step. It is finished only if the network turns out to have an effect."""
    effects: list[NotFusable] = []

    def on_call(real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        own_call = replace(call, tensors=flatten((args, kwargs))[0])
        result, effect = forward.screen(steps, own_call, settings, partial(real, *args, **kwargs))
        if effect is None:
            raise _Harmless
        effects.append(effect)
        return result

    def first_turn(slot: int) -> list[Any]:
        try:
            with forward.network.intercepted(on_call):
                return [whole_step(steps, slot)]
        except _Harmless:
            return []

    with steps.nodes.moved_to(point):
        (outputs,) = steps.nodes.each(first_turn, steps.name, slots=[call.slot], with_grads=True)
    if outputs:
        yield outputs
        raise effects[0] if effects else NotFusable("the step does not call the network as a whole")


class _Harmless(BaseException):
    """Not an Exception, so that the user's own handlers let it pass."""
