"""What a rule is told of its rows: where the matrices and BatchNorm layers lie, and each column's parameter group."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from litflock.strategies.gossip.algorithms.local import NormLayer, ParameterGroups, WeightMatrix
from litflock.strategies.gossip.site.tensors import NodeTensors


class Columns:
    """For the layout that `tensors` has now."""

    def __init__(self, module: nn.Module, optimizers: Sequence[Optimizer], tensors: NodeTensors) -> None:
        self._module = module
        self._optimizers = optimizers
        self._tensors = tensors
        self._layout = tensors.layout
        #: The layers whose running statistics each node holds.
        self.batch_norms = self._find_batch_norms()

    def describe(self) -> dict[str, Any]:
        """The fields of `Setup` that follow from the layout."""
        matrices = [(each, start) for each, start in self._layout.starts.items() if each.dim() > 1 and each.numel()]
        norms = [layer for _, layer in self._shared_norms()]
        return {
            "parameters": sum(self._layout.sizes),
            "matrices": tuple(WeightMatrix(start=at, rows=len(each), columns=each[0].numel()) for each, at in matrices),
            "shapes": tuple(tuple(each.shape) for each in self._layout.starts),
            "value_bytes": self._tensors.x.element_size(),
            "has_buffers": bool(set(self._layout.buffers) - self._layout.personal),
            "batch_norms": tuple(self.batch_norms.values()),
            "has_untracked_batch_norm": any(layer.running_mean is None for layer in norms),
        }

    def groups(self) -> ParameterGroups:
        return ParameterGroups(
            settings=self._settings(),
            group_of_column=lambda: self._group_of_column,
            parameter_of_column=lambda: self._parameter_of_column,
            has_grad=self._tensors.has_grad,
        )

    def _find_batch_norms(self) -> dict[nn.Module, NormLayer]:
        found: dict[nn.Module, NormLayer] = {}
        for name, layer in self._shared_norms():
            mean, variance = (self._layout.aliases.get(f"{name}.running_{each}") for each in ("mean", "var"))
            if mean and variance:
                weight, bias = self._layout.starts.get(layer.weight), self._layout.starts.get(layer.bias)
                affine = None if weight is None or bias is None else (weight, bias)
                found[layer] = NormLayer(
                    mean=mean, variance=variance, channels=layer.num_features, eps=layer.eps, affine=affine
                )
        return found

    def _shared_norms(self) -> list[tuple[str, _BatchNorm]]:
        layers = self._module.named_modules()
        return [
            (name, each) for name, each in layers if isinstance(each, _BatchNorm) and not self._layout.is_personal(each)
        ]

    def _settings(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    @cached_property
    def _group_of_column(self) -> Tensor:
        group_of = {each: index for index, group in enumerate(self._settings()) for each in group["params"]}
        return self._per_column([group_of[each] for each in self._layout.starts])

    @cached_property
    def _parameter_of_column(self) -> Tensor:
        return self._per_column(list(range(len(self._layout.sizes))))

    def _per_column(self, per_parameter: list[int]) -> Tensor:
        columns = torch.tensor(per_parameter, dtype=torch.int32).repeat_interleave(
            torch.tensor(self._layout.sizes, dtype=torch.long)
        )
        return columns.to(self._tensors.x.device)
