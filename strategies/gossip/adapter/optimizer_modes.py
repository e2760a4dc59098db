"""Optimizers with `train()` and `eval()`, such as the schedule-free ones, move the weights when their mode changes."""

import functools
from collections.abc import Callable
from contextlib import ExitStack

from litflock.strategies.gossip.adapter.internals import replaced
from litflock.strategies.gossip.site.nodes import Nodes


def switch_modes_per_node(nodes: Nodes, stack: ExitStack) -> None:
    """Until `stack` closes, a switch between turns is made by every node, and the average follows the nodes."""
    for optimizer in nodes.optimizers.optimizers:
        if all(callable(getattr(optimizer, name, None)) for name in ("train", "eval")):
            for name in ("train", "eval"):
                stack.enter_context(replaced(optimizer, name, _per_node(nodes, getattr(optimizer, name))))


def _per_node(nodes: Nodes, switch: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(switch)
    def switch_each() -> None:
        nodes.invalidate_average()
        if nodes.active is None:
            nodes.each_model(lambda _: switch(), "optimizer_mode")
        elif nodes.active < nodes.count:
            switch()

    return switch_each
