"""Every node's optimizer state, behind the user's own optimizers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor, nn, optim

from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.site.tensors import NodeTensors

State = defaultdict[Any, dict[str, Any]]


class NodeOptimizers:
    """`param_groups` keep their parameters, and `optimizer.state` is swapped from node to node."""

    def __init__(self, optimizers: Sequence[optim.Optimizer], tensors: NodeTensors) -> None:
        self.optimizers, self._tensors = optimizers, tensors
        #: As the optimizers were built. Adagrad, for one, may set its state up there and never again.
        self._initial = [dict(optimizer.state) for optimizer in optimizers]
        self.resize()

    def resize(self) -> None:
        """Give each slot the state of a new optimizer. The average model has one too, which takes no steps."""
        self._states = [*self._copies_for_nodes(self._initial), [defaultdict(dict) for _ in self.optimizers]]
        self.show(0)

    def follow_layout(self) -> None:
        """Give each node the initial state of the parameters that are trained from now on."""
        for states in self._states[:-1]:
            for state, initial in zip(states, self._initial, strict=True):
                state.update(self._copy({key: value for key, value in initial.items() if key not in state}))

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

    def _copy(self, state: Any, device: str | None = None) -> State:
        """Without what some optimizers set up for frozen parameters too."""
        trained = set(self._tensors.layout.exchanged.values())
        kept = {key: value for key, value in state.items() if key in trained or not isinstance(key, nn.Parameter)}
        return defaultdict(dict, apply_to_collection(kept, Tensor, lambda each: each.to(device, copy=True)))


def parameters_of(optimizers: Sequence[optim.Optimizer]) -> list[Tensor]:
    """Those that they hold now, frozen ones too."""
    return [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]


def closure_of(loss: Tensor) -> Callable[[], Any]:
    """For an optimizer that asks for the loss, whose gradient is there already."""
    left = [loss]

    def closure() -> Tensor:
        if not left:
            raise UnsupportedError(
                "The optimizer evaluates the loss more than once in a step, which the nodes cannot do under automatic "
                "optimization. Step it by hand in training_step, with automatic_optimization = False."
            )
        return left.pop().clone()

    return closure
