"""Which part of a LightningModule is the network that can be fused."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from inspect import getattr_static
from types import MethodType
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric, MetricCollection

from litflock.strategies.gossip.execution.bytecode import names_in
from litflock.strategies.gossip.execution.errors import NotFusable
from litflock.strategies.gossip.execution.lightning_internals import WITHOUT_TRAINER, is_compiled_whole
from litflock.strategies.gossip.execution.settings import own_classes, settings_of
from litflock.strategies.gossip.site.torch_internals import is_compiled

#: Gets the real `forward`, and the arguments of a call.
Interceptor = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_LAYER_KEYS = frozenset(vars(nn.Module()))
_NEEDS_TRAINER = frozenset(
    {"trainer", "current_epoch", "global_step", "global_rank", "local_rank", "log", "log_dict", "logger", "optimizers"}
)


class Network:
    """The outermost callable part that holds all trainable parameters.

    Where there is none, it is the module's own `forward`, or else its largest part, such as the encoder under a head.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        trainable = {id(each) for each in module.parameters() if each.requires_grad}
        parts = [(f"{name}.", part) for name, part in module.named_modules() if name and _is_callable(part)]
        holders = [each for each in parts if trainable and trainable <= set(map(id, each[1].parameters()))]
        if not holders and not any("forward" in vars(base) for base in own_classes(type(module))):
            holders = sorted(parts, key=lambda each: -sum(map(torch.numel, each[1].parameters())))
        #: The prefix of its tensors' names, and what the step calls.
        self.prefix: str
        self.called: nn.Module
        self.prefix, self.called = holders[0] if holders else ("", module)
        self._bare = None if self.prefix else object.__new__(type(module))
        self._is_intercepted = False
        names = self.prefix.split(".")[:-1]
        self._around = [module.get_submodule(".".join(names[:depth])) for depth in range(len(names))]

    def settings(self) -> Hashable:
        """A snapshot of all but tensors that the forward pass depends on. Raises if no method can fuse it."""
        if any(map(is_compiled, self._around)) or is_compiled_whole(self.module):
            raise NotFusable("the network is compiled")
        if "forward" in vars(self.called) and not self._is_intercepted:
            raise NotFusable("the network is compiled or wrapped: calling it does more than its class's forward")
        return settings_of(self.current())

    def current(self) -> nn.Module:
        """What to fuse, with the attributes of the node on show."""
        if self._bare is None:
            return self.called
        # Any attribute that changes ends fusing, so this twin has only those that `forward` can reach.
        kind: type = type(self.called)
        own = vars(self.called)
        reached = _names_in_reach(kind)
        if needed := reached & _NEEDS_TRAINER:
            raise NotFusable(f"the module's forward uses {min(needed)!r}")
        # The reference batch gives the module a subclass for a while.
        self._bare.__class__ = kind
        twin = vars(self._bare)
        twin.clear()
        twin.update({key: own[key] for key in own if key in _LAYER_KEYS or {key, key.lstrip("_")} & reached})
        twin["_modules"] = {
            key: part
            for key, part in own["_modules"].items()
            if key in reached or not isinstance(part, Metric | MetricCollection)
        }
        twin.pop("forward", None)
        twin.update(WITHOUT_TRAINER)
        return self._bare

    @contextmanager
    def intercepted(self, interceptor: Interceptor) -> Iterator[None]:
        """Send the calls of the network to `interceptor` for a while."""
        called = self.called
        real = type(self.called).forward

        # A method, so that a copy of the network that the step makes is bound to itself.
        @wraps(real)
        def forward(network: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or network is not called:
                return real(network, *args, **kwargs)
            return interceptor(MethodType(real, network), args, kwargs)

        vars(called)["forward"] = MethodType(forward, called)
        self._is_intercepted = True
        try:
            yield
        finally:
            self._is_intercepted = False
            del vars(called)["forward"]


def _is_callable(part: nn.Module) -> bool:
    # A scripted module's class gives no `forward` when it is asked.
    forward = getattr_static(type(part), "forward")
    return forward is not nn.Module.forward and not isinstance(part, Metric | MetricCollection)


@cache
def _names_in_reach(kind: type) -> frozenset[str]:
    """The names in `forward`, and in the methods and properties of the user's own that it names."""
    names = set()
    pending = ["forward"]
    while pending:
        names.add(name := pending.pop())
        members = [getattr(member, "fget", member) for base in own_classes(kind) if (member := vars(base).get(name))]
        members += [member.__wrapped__ for member in members if hasattr(member, "__wrapped__")]
        pending += {name for each in members if hasattr(each, "__code__") for name in names_in(each.__code__)} - names
    return frozenset(names)
