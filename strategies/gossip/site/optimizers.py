"""Every node's optimizer state, behind the user's own optimizers."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor, nn, optim

from litflock.strategies.gossip.site.tensors import NodeTensors

State = defaultdict[Any, dict[str, Any]]


class NodeOptimizers:
    """`param_groups` keep their parameters, and `optimizer.state` is swapped from node to node."""

    def __init__(self, optimizers: Sequence[optim.Optimizer], tensors: NodeTensors) -> None:
        self._tensors = tensors
        self.take(optimizers)

    def take(self, optimizers: Sequence[optim.Optimizer]) -> None:
        """Every node starts with the state that these have now."""
        self.optimizers = list(optimizers)
        #: As the optimizers were built. Adagrad, for one, may set its state up there and never again.
        self._initial = [dict(optimizer.state) for optimizer in optimizers]
        self.resize()

    def resize(self) -> None:
        """Give each slot the state of a new optimizer. The average model has one too, which takes no steps."""
        self._states = self._copies_for_nodes(list(map(self._of_trained, self._initial)))
        self._states.append([defaultdict(dict) for _ in self.optimizers])
        self.show(0)

    def follow_layout(self) -> None:
        """Give each node the initial state of the parameters that are trained from now on."""
        for states in self._states[:-1]:
            self._fill_in(states)

    def show(self, slot: int) -> None:
        for optimizer, state in zip(self.optimizers, self._states[slot], strict=True):
            optimizer.state = state

    def release(self) -> None:
        """Move every node's state to the CPU, and leave the first node's in the optimizers."""
        if not self._tensors.x.is_cpu:
            distinct = {id(states): states for states in self._states}
            for states in distinct.values():
                states[:] = [self._copy(state, "cpu") for state in states]
        self.show(0)

    def state_dicts(self) -> list[dict[str, Any]]:
        """Of the slot on show."""
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load(self, slot: int, saved: Sequence[dict[str, Any]], settings: bool = True) -> None:
        """Take one `state_dict` per optimizer. Without `settings`, the groups keep their present rates."""
        self.separate()
        for optimizer, state_dict in zip(self.optimizers, saved, strict=True):
            groups = optimizer.param_groups
            optimizer.load_state_dict(state_dict)
            if not settings:
                optimizer.param_groups = groups
        if slot < self._tensors.count:
            self._states[slot][:] = [self._copy(optimizer.state) for optimizer in self.optimizers]
            self._fill_in(self._states[slot])
        self.show(0)

    def load_settings(self, saved: Sequence[dict[str, Any]]) -> None:
        """Take the rates and other settings of the parameter groups, for the slot on show."""
        for optimizer, state_dict in zip(self.optimizers, saved, strict=True):
            for group, settings in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
                group.update({key: value for key, value in settings.items() if key != "params"})

    def separate(self) -> None:
        """Let no two nodes' states have any memory or counter in common."""

    def _copies_for_nodes(self, states: Sequence[Any]) -> list[list[State]]:
        """Nodes that are one model have one list."""
        if self._tensors.is_one_model:
            return [list(map(self._copy, states))] * self._tensors.count
        return [list(map(self._copy, states)) for _ in range(self._tensors.count)]

    def _fill_in(self, states: Sequence[State]) -> None:
        for state, initial in zip(states, map(self._of_trained, self._initial), strict=True):
            state.update(self._copy({key: value for key, value in initial.items() if key not in state}))

    def _of_trained(self, state: Any) -> dict[Any, Any]:
        """Without what some optimizers set up for frozen parameters too."""
        frozen = set(self._tensors.layout.frozen.values())
        return {key: value for key, value in state.items() if not (isinstance(key, nn.Parameter) and key in frozen)}

    def _copy(self, state: Any, device: str | None = None) -> State:
        return defaultdict(dict, apply_to_collection(dict(state), Tensor, lambda each: each.to(device, copy=True)))


def parameters_of(optimizers: Sequence[optim.Optimizer]) -> list[Tensor]:
    """Those that they hold now, frozen ones too."""
    return [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]


def take_out(
    parameters: Collection[Tensor], optimizers: Sequence[optim.Optimizer], saved: Sequence[dict[str, Any]]
) -> list[dict[int, Any]]:
    """Remove these parameters' states from the optimizers' `state_dict`s, and return them."""
    ids, taken = set(map(id, parameters)), []
    for optimizer, state_dict in zip(optimizers, saved, strict=True):
        indices = (index for group in state_dict["param_groups"] for index in group["params"])
        own = {index for index, each in zip(indices, parameters_of([optimizer]), strict=False) if id(each) in ids}
        taken.append({index: state for index, state in state_dict["state"].items() if index in own})
        state_dict["state"] = {index: state for index, state in state_dict["state"].items() if index not in own}
    return taken


def put_back(saved: Sequence[dict[str, Any]], taken: Sequence[dict[int, Any]]) -> list[dict[str, Any]]:
    return [{**each, "state": {**each["state"], **own}} for each, own in zip(saved, taken, strict=True)]
