"""What a rule is told of the Trainer's optimizer and of the network."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import SGD, Optimizer

from litflock.strategies.gossip.adapter.privacy.opacus_parts import opacus_classes
from litflock.strategies.gossip.algorithms.local import LocalOptimizer, NormLayer, ParameterGroups, WeightMatrix
from litflock.strategies.gossip.options import Settings
from litflock.strategies.gossip.site.tensors import NodeTensors


def describe_training(trainer: Trainer, tensors: NodeTensors, settings: Settings) -> dict[str, Any]:
    """The fields of `Setup` that come from the optimizer and the network."""
    module, dtype = trainer.lightning_module, tensors.x.dtype
    return {
        "optimizer": describe_optimizer(trainer.optimizers[0], is_manual=not module.automatic_optimization),
        "half_dtype": settings.message_dtype or (dtype if dtype.itemsize == 2 else None),
        "narrows_messages": settings.message_dtype is not None,
        "parameters": tensors.x.shape[1],
        "matrices": tuple(
            WeightMatrix(start=start, rows=len(each), columns=each[0].numel())
            for each, start in zip(tensors.trained.values(), _first_columns(tensors), strict=False)
            if each.dim() > 1 and each.numel()
        ),
        "batch_norms": tuple(batch_norms(module, tensors).values()),
        "has_untracked_batch_norm": any(
            isinstance(layer, _BatchNorm) and layer.running_mean is None for layer in module.modules()
        ),
    }


def describe_optimizer(optimizer: Optimizer, is_manual: bool = False) -> LocalOptimizer:
    if opacus_classes(optimizer) and not is_manual:
        # The gradients are private before a rule sees them, so all that is left is the plain optimizer's step.
        optimizer = optimizer.original_optimizer  # type: ignore[attr-defined]
    groups, name = optimizer.param_groups, type(optimizer).__name__
    defaults = {"momentum": 0.0, "nesterov": False, "dampening": 0.0}
    fields: Any = {key: tuple(group.get(key, none) for group in groups) for key, none in defaults.items()}
    has_hooks = any(getattr(optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post"))
    return LocalOptimizer(
        name=name,
        is_sgd=isinstance(optimizer, SGD),
        is_stock=type(optimizer) is getattr(torch.optim, name, None) and not has_hooks,
        is_manual=is_manual,
        has_weight_decay=any(group.get("weight_decay") for group in groups),
        momentum_decay=max(float(group.get("betas", [group.get("momentum") or 0])[0] or 0) for group in groups),
        **fields,
    )


def batch_norms(module: nn.Module, tensors: NodeTensors) -> dict[nn.Module, NormLayer]:
    """The layers whose running statistics each node holds."""
    column = dict(zip(map(id, tensors.trained.values()), _first_columns(tensors), strict=False))
    found: dict[nn.Module, NormLayer] = {}
    for name, layer in module.named_modules():
        mean, variance = (tensors.aliases.get(f"{name}.running_{each}") for each in ("mean", "var"))
        if isinstance(layer, _BatchNorm) and mean and variance:
            weight, bias = column.get(id(layer.weight)), column.get(id(layer.bias))
            affine = None if weight is None or bias is None else (weight, bias)
            found[layer] = NormLayer(
                mean=mean, variance=variance, channels=layer.num_features, eps=layer.eps, affine=affine
            )
    return found


def _first_columns(tensors: NodeTensors) -> Iterator[int]:
    return accumulate((each.numel() for each in tensors.trained.values()), initial=0)


class Columns:
    """Which parameter and which of the optimizers' groups each column of the weights belongs to."""

    def __init__(self, trainer: Trainer, tensors: NodeTensors) -> None:
        self._trainer, self._tensors = trainer, tensors

    def groups(self) -> ParameterGroups:
        return ParameterGroups(
            settings=self._settings(),
            group_of_column=lambda: self._group_of_column,
            parameter_of_column=lambda: self._parameter_of_column,
            has_grad=self._tensors.has_grad,
        )

    def _settings(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]

    @cached_property
    def _group_of_column(self) -> Tensor:
        group_of = {id(each): index for index, group in enumerate(self._settings()) for each in group["params"]}
        return self._per_column([group_of[id(each)] for each in self._tensors.trained.values()])

    @cached_property
    def _parameter_of_column(self) -> Tensor:
        return self._per_column(list(range(len(self._tensors.trained))))

    def _per_column(self, per_parameter: list[int]) -> Tensor:
        sizes = torch.tensor([each.numel() for each in self._tensors.trained.values()])
        return torch.tensor(per_parameter, dtype=torch.int32).repeat_interleave(sizes).to(self._tensors.x.device)
