"""What a suspended step has set around itself. It is taken away for the other nodes' steps, and given back."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from litflock.strategies.gossip.site.streams import numpy_state, set_numpy_state, set_torch_state, torch_state
from litflock.strategies.gossip.site.torch_internals import edit_count, set_edit_counts


@dataclass(kw_only=True)
class Ambient:
    """Two are equal if a network would compute the same in them."""

    is_grad_enabled: bool
    casts: bool
    cast_dtype: torch.dtype
    default_dtype: torch.dtype
    requires_grad: list[bool]
    training: list[bool]
    #: Each layer's parameters, which `functional_call` swaps for others, and their ids.
    weights: list[dict[str, Any]] = field(compare=False)
    weight_ids: list[int]
    #: One node's optimizer step would otherwise seem to have changed what another's graph has saved.
    edits: list[int] = field(compare=False)
    of_torch: list[Tensor] = field(compare=False)
    of_numpy: Any = field(compare=False)
    of_python: Any = field(compare=False)


class Surroundings:
    def __init__(self, layers: Sequence[nn.Module], parameters: Sequence[Tensor], device: torch.device) -> None:
        self._layers = layers
        self._parameters = parameters
        self._tables = [layer._parameters for layer in layers if layer._parameters]
        self._device = device

    def capture(self) -> Ambient:
        return Ambient(
            is_grad_enabled=torch.is_grad_enabled(),
            casts=torch.is_autocast_enabled(self._device.type),
            cast_dtype=torch.get_autocast_dtype(self._device.type),
            default_dtype=torch.get_default_dtype(),
            requires_grad=[each.requires_grad for each in self._parameters],
            training=[layer.training for layer in self._layers],
            weights=list(map(dict, self._tables)),
            weight_ids=[id(each) for table in self._tables for each in table.values()],
            edits=list(map(edit_count, self._parameters)),
            of_torch=torch_state(self._device),
            of_numpy=numpy_state(),
            of_python=random.getstate(),
        )

    def restore(self, ambient: Ambient) -> None:
        self.restore_modes(ambient)
        for parameter, requires_grad in zip(self._parameters, ambient.requires_grad, strict=True):
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)
        for layer, training in zip(self._layers, ambient.training, strict=True):
            if layer.training != training:
                layer.training = training
        for table, weights in zip(self._tables, ambient.weights, strict=True):
            table.update(weights)
        set_edit_counts(self._parameters, ambient.edits)
        set_torch_state(ambient.of_torch, self._device)
        set_numpy_state(ambient.of_numpy)
        random.setstate(ambient.of_python)

    def restore_modes(self, ambient: Ambient) -> None:
        """Only what belongs to torch, and not to the module."""
        torch.set_grad_enabled(ambient.is_grad_enabled)
        torch.set_autocast_enabled(self._device.type, ambient.casts)
        torch.set_autocast_dtype(self._device.type, ambient.cast_dtype)
        # It holds casts of another node's weights.
        torch.clear_autocast_cache()
        torch.set_default_dtype(ambient.default_dtype)
