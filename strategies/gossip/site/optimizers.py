"""Every node's optimizer state, behind the user's own optimizers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn, optim

from litflock.strategies.gossip.simulation.blocks import Block, blocks_of
from litflock.strategies.gossip.site.tensors import NodeTensors

# These treat each number apart, so one call on stacked parameters steps all nodes. Adafactor or Muon would be wrong.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop),
)
_State = defaultdict[Any, dict[str, Any]]


class NodeOptimizers:
    """`param_groups` keep their parameters, and `optimizer.state` is swapped from node to node."""

    def __init__(self, optimizers: Sequence[optim.Optimizer], tensors: NodeTensors) -> None:
        self.optimizers, self._tensors = optimizers, tensors
        self._initial = [self._copy(optimizer.state) for optimizer in optimizers]
        self.resize()

    def resize(self) -> None:
        """Give each slot the state of a new optimizer. The average model has one too, which takes no steps."""
        self._states = [list(map(self._copy, self._initial)) for _ in range(self._tensors.count)]
        self._states.append([defaultdict(dict) for _ in self.optimizers])
        #: The first optimizer's state for all nodes at once, while it steps them so. `_states` are views of it.
        self._stacked: _State | None = None
        self._blocks: list[list[Block]] = []
        self.show(0)

    def show(self, slot: int) -> None:
        for optimizer, state in zip(self.optimizers, self._states[slot], strict=True):
            optimizer.state = state

    def release(self) -> None:
        """Move every node's state to the CPU, and leave the first node's in the optimizers."""
        if not self._tensors.x.is_cpu:
            self._states = [[self._copy(state, "cpu") for state in states] for states in self._states]
            self._stacked = None
        self._blocks = []
        self.show(0)

    def state_dicts(self) -> list[dict[str, Any]]:
        """Of the slot on show."""
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load(self, slot: int, saved: Sequence[dict[str, Any]], settings: bool = True) -> None:
        """Take one `state_dict` per optimizer. Without `settings`, the groups keep their present rates."""
        self._unstack()
        for optimizer, state_dict in zip(self.optimizers, saved, strict=True):
            groups = optimizer.param_groups
            optimizer.load_state_dict(state_dict)
            if not settings:
                optimizer.param_groups = groups
        if slot < self._tensors.count:
            self._states[slot] = [self._copy(optimizer.state) for optimizer in self.optimizers]
        self.show(0)

    def load_settings(self, saved: Sequence[dict[str, Any]]) -> None:
        """Take the rates and other settings of the parameter groups, for the slot on show."""
        for optimizer, state_dict in zip(self.optimizers, saved, strict=True):
            for group, settings in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
                group.update({key: value for key, value in settings.items() if key != "params"})

    def step_together(self, **kwargs: Any) -> bool:
        """Step all nodes in one call. False, with nothing done, where that would differ from one call per node."""
        optimizer, tensors = self.optimizers[0], self._tensors
        if not tensors.count:
            return True
        if not self._can_stack(optimizer):
            self._unstack()
            return False
        if fresh := self._stacked is None:
            self._blocks = blocks_of(optimizer, tensors)
        if (stacked := self._stack() if self._stacked is None else self._stacked) is None:
            return False
        keys_before = sum(map(len, stacked.values()))
        own_parameters = [group["params"] for group in optimizer.param_groups]
        tensors.synchronize()
        optimizer.state = self._stacked = stacked
        try:
            for group, blocks in zip(optimizer.param_groups, self._blocks, strict=True):
                group["params"] = [block.take(tensors) for block in blocks]
            optimizer.step(**kwargs)
        finally:
            for group, blocks, parameters in zip(optimizer.param_groups, self._blocks, own_parameters, strict=True):
                group["params"] = parameters
                for block in blocks:
                    block.put_back(tensors)
            tensors.restage()
            if fresh or keys_before != sum(map(len, stacked.values())):
                self._states[:-1] = [[self._row_of(stacked, slot)] for slot in range(tensors.count)]
            self.show(0)
        return True

    def _can_stack(self, optimizer: optim.Optimizer) -> bool:
        return (
            type(optimizer) in _ELEMENTWISE
            and not any(group.get("fused") for group in optimizer.param_groups)
            and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
            and all(map(all, self._tensors.has_grad))
        )

    def _stack(self) -> _State | None:
        """None where the nodes' states differ in kind, as after a step that only some of them took."""
        stacked: _State = defaultdict(dict)
        for block in (block for blocks in self._blocks for block in blocks):
            parts = [states[0].get(parameter, {}) for states in self._states[:-1] for parameter in block.parameters]
            if any(part.keys() != parts[0].keys() for part in parts):
                return None
            for key, first in parts[0].items():
                if _is_counter(key, first):
                    if any(part[key] != first for part in parts):
                        return None
                    stacked[block.stand_in][key] = first.clone() if isinstance(first, Tensor) else first
                else:
                    joined = torch.cat([part[key].reshape(-1) for part in parts])
                    stacked[block.stand_in][key] = joined.view(self._tensors.count, -1)
        return stacked

    def _unstack(self) -> None:
        if self._stacked is not None:
            self._states, self._stacked = [[self._copy(states[0])] for states in self._states], None
            self.show(0)

    def _row_of(self, stacked: _State, slot: int) -> _State:
        rows: _State = defaultdict(dict)
        for block in (block for blocks in self._blocks for block in blocks):
            for key, value in stacked.get(block.stand_in, {}).items():
                parts = [value] * len(block.parameters) if _is_counter(key, value) else block.split(value[slot])
                for parameter, part in zip(block.parameters, parts, strict=True):
                    rows[parameter][key] = part
        return rows

    def _copy(self, state: Any, device: str | None = None) -> _State:
        """Without what some optimizers set up for frozen parameters too."""
        trained = set(self._tensors.trained.values())
        kept = {key: value for key, value in state.items() if key in trained or not isinstance(key, nn.Parameter)}
        return defaultdict(dict, apply_to_collection(kept, Tensor, lambda each: each.to(device, copy=True)))


def _is_counter(key: str, value: Any) -> bool:
    return key in ("step", "mu_product") or not isinstance(value, Tensor)
