"""Optimizers by name."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, optim

from litflock.common.errors import UsageError
from litflock.common.registry import Registry


@dataclass(frozen=True)
class NamedOptimizer:
    """A torch optimizer with its usual learning rate, and its usual momentum if it takes one."""

    build: Callable[..., optim.Optimizer]
    lr: float
    momentum: float | None = None


OPTIMIZERS: Registry[NamedOptimizer] = Registry(
    "optimizer",
    {
        "sgd": NamedOptimizer(optim.SGD, lr=0.1, momentum=0.9),
        "nesterov": NamedOptimizer(partial(optim.SGD, nesterov=True), lr=0.1, momentum=0.9),
        "adam": NamedOptimizer(optim.Adam, lr=1e-3),
        "adamw": NamedOptimizer(optim.AdamW, lr=1e-3),
        "adagrad": NamedOptimizer(optim.Adagrad, lr=1e-2),
        "adadelta": NamedOptimizer(optim.Adadelta, lr=1.0),
    },
)


def named_optimizer(
    name: str, lr: float | None, momentum: float | None, weight_decay: float
) -> Callable[[Iterable[Tensor]], optim.Optimizer]:
    """Check the settings now, and return a function from parameters to their optimizer."""
    entry = OPTIMIZERS[name]
    settings = {"lr": entry.lr if lr is None else lr, "weight_decay": weight_decay}
    if entry.momentum is not None:
        settings["momentum"] = entry.momentum if momentum is None else momentum
    elif momentum:
        raise UsageError(f"The optimizer {name} takes no momentum. Leave momentum out, or use sgd or nesterov.")
    for key, value in settings.items():
        if not 0 <= value < float("inf"):
            raise UsageError(f"{key} must be a finite number of at least 0, not {value}.")
    if entry is OPTIMIZERS["nesterov"] and settings["momentum"] == 0:
        raise UsageError("Nesterov's method needs momentum above 0. Set momentum, or use sgd.")
    return partial(entry.build, **{key: float(value) for key, value in settings.items()})
