"""How Opacus's objects are recognized. The library does not import Opacus, which most users do not have."""

import inspect
from typing import Any

from lightning.pytorch import Trainer
from torch import nn
from torch.optim import Optimizer


def opacus_classes(thing: object) -> list[str]:
    return [base.__name__ for base in type(thing).__mro__ if base.__module__.startswith("opacus.")]


def is_private(trainer: Trainer) -> bool:
    """Whether the Trainer's optimizers are Opacus's. They outlast `fit`, so this holds in a later `test` too."""
    return any(map(opacus_classes, trainer.optimizers))


def _accounting_of(optimizer: Any) -> dict[str, Any]:
    """The variables of the hook by which an accountant follows the optimizer."""
    hook = optimizer.step_hook if opacus_classes(optimizer) else None
    is_accountants = inspect.isfunction(hook) and hook.__module__.startswith("opacus.")
    return dict(inspect.getclosurevars(hook).nonlocals) if is_accountants else {}  # type: ignore[arg-type]


def accountant_of(optimizer: Optimizer) -> Any:
    return _accounting_of(optimizer).get("self")


def planned_rate_of(optimizer: Optimizer) -> float | None:
    """The share of the records in a batch, as Opacus has worked it out from the loader that it was given."""
    return _accounting_of(optimizer).get("sample_rate")


def asks_for_poisson_sampling(module: nn.Module) -> bool:
    """All that `poisson_sampling=True` leaves on the network is that its hooks forbid accumulation."""
    hooks = (hook for layer in module.modules() for hook in layer._forward_hooks.values())
    return any(getattr(getattr(hook, "__self__", None), "grad_accumulation_allowed", True) is False for hook in hooks)


def clips_in_backward(optimizer: Optimizer) -> bool:
    """Ghost clipping keeps no gradient per sample."""
    return "DPOptimizerFastGradientClipping" in opacus_classes(optimizer)


def adapts_its_bound(optimizer: Optimizer) -> bool:
    return "AdaClipDPOptimizer" in opacus_classes(optimizer)


def was_made_private(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "grad_sample") and hasattr(parameter, "summed_grad")
