"""The flags that a fine-tuning schedule turns on and off. Lightning's checkpoints leave them out."""

from collections.abc import Mapping

from torch import nn


def switches_of(module: nn.Module) -> dict[str, bool]:
    return {name: bool(getattr(owner, key)) for name, (owner, key) in _places(module).items()}


def set_switches(module: nn.Module, switches: Mapping[str, bool]) -> None:
    for name, (owner, key) in _places(module).items():
        if name in switches:
            setattr(owner, key, switches[name])


def _places(module: nn.Module) -> dict[str, tuple[object, str]]:
    owners = {"requires_grad": module.named_parameters(), "track_running_stats": module.named_modules()}
    return {
        f"{name}.{key}": (owner, key) for key, each in owners.items() for name, owner in each if hasattr(owner, key)
    }
