"""The back end for a module with `stacked_training_step`. No user code runs per node, so no node needs a turn."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from litflock.strategies.gossip.execution.backend import Loop, Steps
from litflock.strategies.gossip.execution.errors import NotFusable
from litflock.strategies.gossip.execution.fused_forward import FusedForward
from litflock.strategies.gossip.execution.fx.method import ONE_ARGUMENT
from litflock.strategies.gossip.execution.group import Call
from litflock.strategies.gossip.execution.screening import screen_first
from litflock.strategies.gossip.site.streams import borrowed_generators


class Stacked:
    def __init__(self, forward: FusedForward) -> None:
        self._forward = forward

    def run(self, steps: Steps, slots: range, point: Tensor | None) -> Iterator[list[Any]]:
        if not (steps.is_training and all(map(_is_tensor_pair, steps.batches))):
            return
        calls = [Call(slot, [steps.batches[slot][0]], ONE_ARGUMENT) for slot in slots]
        if len({call.signature for call in calls}) > 1:
            return
        forward = self._forward
        settings = self._forward.network.settings()
        if not forward.is_screened(steps, calls[0], settings):
            yield from screen_first(forward, steps, calls[0], settings, point)
        with borrowed_generators(steps.device):
            size = forward.group_size(steps, calls[0], settings)
        stacks = steps.nodes.tensors.stacks_at(point)
        for start in range(0, len(calls), size):
            group = slots[start : start + size]
            try:
                with borrowed_generators(steps.device):
                    done = forward.traced_pass(steps, calls[start : start + size], settings, stacks)
            except NotFusable:
                raise
            except Exception:
                # If the network or the batch is at fault, this raises the error that the user would expect.
                list(Loop().run(steps, group, point))
                raise
            if done is None:
                return
            loss, outputs = steps.stacked_loss(group, done.outputs[0])
            done.group.backward([loss], None, range(len(group)))
            yield outputs


def _is_tensor_pair(batch: Any) -> bool:
    return isinstance(batch, list | tuple) and len(batch) == 2 and all(isinstance(each, Tensor) for each in batch)
