"""One call of an optimizer for all nodes, on stand-in parameters that hold all their weights."""

from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from typing_extensions import override

from litflock.strategies.gossip.simulation.blocks import Block, blocks_of
from litflock.strategies.gossip.site.optimizers import NodeOptimizers, State
from litflock.strategies.gossip.site.tensors import NodeTensors

# These treat each number apart, so one call on stacked parameters steps all nodes. Adafactor or Muon would be wrong.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop),
)


class StackedOptimizers(NodeOptimizers):
    def __init__(self, optimizers: Sequence[optim.Optimizer], tensors: NodeTensors) -> None:
        #: The first optimizer's state for all nodes at once, while it steps them so. `_states` are views of it.
        self._stacked: State | None = None
        self._blocks: list[list[Block]] = []
        super().__init__(optimizers, tensors)

    @override
    def resize(self) -> None:
        self._stacked = None
        super().resize()

    @override
    def release(self) -> None:
        if not self._tensors.x.is_cpu:
            self._stacked = None
        self._blocks = []
        super().release()

    @override
    def load(self, slot: int, saved: Sequence[dict[str, Any]], settings: bool = True) -> None:
        if not (slot and self._tensors.is_one_model):
            super().load(slot, saved, settings)

    def copy_for_each_node(self) -> None:
        """The nodes were one model until now."""
        self._states[:-1] = self._copies_for_nodes(self._states[0])

    def show_on_request(self, prepare: Callable[[], None]) -> None:
        """For a node's turn while there is one state for all. `prepare` must show the node a state of its own."""
        for optimizer in self.optimizers:
            optimizer.state = _StateOnRequest(optimizer, prepare)  # type: ignore[assignment]

    def step_together(self, **kwargs: Any) -> bool:
        """Step all nodes in one call. False, with nothing done, where that would differ from one call per node."""
        optimizer, tensors = self.optimizers[0], self._tensors
        if not tensors.count:
            return True
        if not self._can_stack(optimizer):
            self.separate()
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
            and not self._tensors.layout.personal_parameters
        )

    def _stack(self) -> State | None:
        """None where the nodes' states differ in kind, as after a step that only some of them took."""
        stacked: State = defaultdict(dict)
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

    @override
    def separate(self) -> None:
        if self._stacked is not None:
            self._states, self._stacked = [[self._copy(states[0])] for states in self._states], None
            self.show(0)

    def _row_of(self, stacked: State, slot: int) -> State:
        rows: State = defaultdict(dict)
        for block in (block for blocks in self._blocks for block in blocks):
            for key, value in stacked.get(block.stand_in, {}).items():
                parts = [value] * len(block.parameters) if _is_counter(key, value) else block.split(value[slot])
                for parameter, part in zip(block.parameters, parts, strict=True):
                    rows[parameter][key] = part
        return rows


class _StateOnRequest(MutableMapping[Any, Any]):
    def __init__(self, optimizer: optim.Optimizer, prepare: Callable[[], None]) -> None:
        self._optimizer = optimizer
        self._prepare = prepare

    @property
    def _own(self) -> State:
        if isinstance(self._optimizer.state, _StateOnRequest):
            self._prepare()
        return self._optimizer.state

    def __getitem__(self, key: Any) -> Any:
        return self._own[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._own[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._own[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._own

    def __iter__(self) -> Iterator[Any]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own)

    def get(self, key: Any, default: Any = None) -> Any:
        return self._own.get(key, default)


def _is_counter(key: str, value: Any) -> bool:
    return key in ("step", "mu_product") or not isinstance(value, Tensor)
