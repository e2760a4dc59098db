"""Personal parameters in a backward pass that serves all nodes at once.

A graph holds a parameter and not its memory, so it would find one node's values in every node's, and add up their
gradients. Each node's step therefore computes with stand-ins of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.execution.lockstep.batch_norm import BatchNormCall
from litflock.strategies.gossip.execution.lockstep.intercepting import Intercepting
from litflock.strategies.gossip.site.nodes import Nodes

_VIEWS = frozenset({"T", "mT", "H", "mH"})
_ON_THE_PARAMETER = frozenset({"__get__", "__set__", "__hash__", "__deepcopy__", "requires_grad_"})


class StandIns:
    """For one batch."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._names = {id(tensor): name for name, tensor in nodes.tensors.layout.personal_model.items()}
        self._made: dict[tuple[int, str, bool], Tensor] = {}
        self._ids = set(self._names)

    def mode_for(self, slot: int, handlers: dict[Any, Callable[..., Any]]) -> Intercepting:
        return _Replacing(handlers, lambda tensor: self._of(slot, tensor)) if self._names else Intercepting(handlers)

    def is_personal(self, call: BatchNormCall) -> bool:
        return id(call.weight if call.running_mean is None else call.running_mean) in self._ids

    def before_backward(self) -> None:
        self._nodes.personal_gradients.show(None)

    def collect_gradients(self, shares: Sequence[float]) -> None:
        """The pass was that of the whole job's loss, in which each node's counts by its share."""
        found = [(slot, name, each) for (slot, name, _), each in self._made.items() if each.grad is not None]
        for name, parameter in self._nodes.tensors.layout.personal_parameters.items():
            if parameter.grad is not None and self._nodes.count > 1:
                raise UnsupportedError(
                    f"The personal {name} goes into an autograd Function or a script, where simulated nodes that share "
                    "a backward pass cannot keep it apart. Pass `parameter * 1`, or give each node its own process."
                )
            found += [(0, name, parameter)] * (parameter.grad is not None)
        for slot, name, leaf in found:
            assert leaf.grad is not None
            gradient, leaf.grad = leaf.grad.detach() / shares[slot], None
            self._nodes.personal_gradients.add(slot, name, gradient)

    def _of(self, slot: int, tensor: Tensor) -> Tensor:
        if (name := self._names.get(id(tensor))) is None:
            return tensor
        if (key := (slot, name, tensor.requires_grad)) not in self._made:
            self._made[key] = self._nodes.tensors.stacks[name][slot].data.requires_grad_(tensor.requires_grad)
            self._ids.add(id(self._made[key]))
        return self._made[key]


class _Replacing(Intercepting):
    def __init__(self, handlers: dict[Any, Callable[..., Any]], replace: Callable[[Tensor], Tensor]) -> None:
        super().__init__(handlers)
        self._replace = replace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_view = getattr(getattr(func, "__self__", None), "__name__", None) in _VIEWS
        if torch.is_grad_enabled() and (is_view or getattr(func, "__name__", None) not in _ON_THE_PARAMETER):
            args = self._within(tuple(args))
            kwargs = kwargs and {key: self._within(value) for key, value in kwargs.items()}
        return super().__torch_function__(func, types, args, kwargs)

    def _within(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._within, value))
        return self._replace(value) if isinstance(value, Tensor) else value
