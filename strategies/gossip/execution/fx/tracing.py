"""torch.fx, made to notice what it would otherwise drop without a word."""

import copy
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from litflock.strategies.gossip.execution.errors import NotFusable, attempt
from litflock.strategies.gossip.execution.fx.norms import layer_rule
from litflock.strategies.gossip.execution.settings import own_classes, settings_of
from litflock.strategies.gossip.execution.surroundings import no_checkpointing
from litflock.strategies.gossip.site.streams import borrowed_generators, drawn_outside_torch, torch_state

_UNTRACEABLE = "torch.fx cannot trace the network"
_METADATA = frozenset({"shape", "dtype", "device", "ndim", "size", "dim", "numel", "is_cuda", "requires_grad"})


class _Proxy(fx.Proxy):
    """fx records `a += b` as `a = a + b`, which loses the change for every other name of `a`."""

    def __getattr__(self, name: str) -> Any:
        return _Attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("data", "requires_grad", "grad"):
            raise NotFusable(f"the network's forward assigns to a tensor's .{name}")
        super().__setattr__(name, value)


class _Attribute(fx.proxy.Attribute, _Proxy):
    pass


def _record(function: Callable[..., Any]) -> Callable[..., fx.Proxy]:
    return lambda self, other: attempt(
        _UNTRACEABLE, self.tracer.create_proxy, "call_function", function, (self, other), {}
    )


for _name in ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor", "imatmul"):
    setattr(_Proxy, f"__{_name}__", _record(getattr(operator, _name)))


def modes(device_type: str) -> tuple[bool, torch.dtype | None]:
    """Whether gradients are on, and the autocast type if autocast is."""
    casting = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.is_grad_enabled(), torch.get_autocast_dtype(device_type) if casting else None


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self) -> None:
        super().__init__()
        self._modes = modes("cpu"), modes("cuda")

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return layer_rule(module) is not None

    def proxy(self, node: fx.Node) -> fx.Proxy:
        if (modes("cpu"), modes("cuda")) != self._modes:
            raise NotFusable("the network's forward switches gradients or autocast, or has a backward of its own")
        return _Proxy(node, self)


class _NoEagerWeights(TorchFunctionMode):
    """Arithmetic on `self.parameters()` bypasses fx, and would freeze one node's weights into the trace."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self._weights = {id(tensor) for tensor in (*network.parameters(), *network.buffers())}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name not in _METADATA and name != "__hash__":
            leaves: list[Any] = []
            fx.node.map_aggregate((args, kwargs), leaves.append)
            traced = any(isinstance(leaf, fx.Proxy) for leaf in leaves)
            if not traced and any(id(leaf) in self._weights for leaf in leaves):
                raise NotFusable("the network's forward reaches its weights other than by attribute")
        return attempt(_UNTRACEABLE, func, *args, **(kwargs or {}))


@contextmanager
def _no_random_draws(device: torch.device) -> Iterator[None]:
    of_torch, of_others = torch_state(device), drawn_outside_torch()
    with borrowed_generators(device):
        yield
        if drawn_outside_torch() != of_others or not all(map(torch.equal, torch_state(device), of_torch)):
            raise NotFusable("the network's forward draws random numbers other than by dropout")


def _length(value: Any) -> Any:
    if isinstance(value, fx.Proxy):
        return value.tracer.create_proxy("call_function", len, (value,), {})
    return attempt(_UNTRACEABLE, len, value)


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is None:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextmanager
def _traceable_len(network: nn.Module) -> Iterator[None]:
    """`x.view(len(x), -1)` is common, and fx can record `len` only where the name is replaced."""
    classes = {base for module in network.modules() for base in own_classes(type(module))}
    with ExitStack() as patches:
        for home in {sys.modules.get(kind.__module__) for kind in classes}:
            if home is not None and not hasattr(home, "len") and home.__name__ != __name__:
                patches.enter_context(_replaced(home, "len", _length))
        yield


def _refuse_custom_backward(function: type, *args: Any, **kwargs: Any) -> None:
    raise NotFusable(f"the network uses {function.__name__}, which has a backward of its own")


class _OneInput(nn.Module):
    """Further arguments of the network's forward keep their defaults, and fx keeps its constants here."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor) -> Any:
        return attempt(_UNTRACEABLE, type(self.network).forward, self.network, inputs)


def trace(network: nn.Module) -> tuple[nn.Module, fx.Graph]:
    """A stand-in that holds a copy of the network as `.network`, sharing only its parameters, and its graph."""
    device = next((tensor.device for tensor in network.parameters()), torch.device("cpu"))
    shared: dict[int, Any] = {id(parameter): parameter for parameter in network.parameters()}
    with torch.inference_mode(False):
        stand_in = _OneInput(attempt("the network cannot be copied", copy.deepcopy, network, shared))
    before = settings_of(stand_in.network)
    with (
        _no_random_draws(device),
        _traceable_len(network),
        no_checkpointing(),
        _replaced(torch.autograd.Function, "apply", classmethod(_refuse_custom_backward)),
        _NoEagerWeights(stand_in),
    ):
        graph = attempt(_UNTRACEABLE, _Tracer().trace, stand_in)
    # `self.total += x` leaves a proxy in a buffer's place, which cannot be compared.
    if attempt(_UNTRACEABLE, operator.ne, settings_of(stand_in.network), before):
        raise NotFusable("the network's forward changes its own attributes")
    return stand_in, graph
