"""What burst training needs of a module and its batches. All ranks reach one verdict, so none is left waiting."""

import copy
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from litflock.common.errors import UsageError
from litflock.strategies.burst.exchange import Exchange, Layout
from litflock.strategies.burst.stages import state_restored


def check_module(module: LightningModule) -> None:
    kind = type(module)
    if not isinstance(getattr(module, "network", None), nn.Module) or not callable(getattr(module, "loss", None)):
        raise UsageError(
            f"Burst training must know the network and the loss of {kind.__name__}. Give it an attribute `network` "
            "(an nn.Module) and a method `loss(outputs, targets)` that returns the mean over the batch."
        )
    if not module.automatic_optimization:
        raise UsageError("Burst training runs the backward pass itself. Leave `automatic_optimization` on.")
    if any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules()):
        raise UsageError("Burst training shares BatchNorm's statistics by itself. Leave out `sync_batchnorm`.")


def check_training_step(module: LightningModule, batch: Any, arguments: Sequence[Any], exchange: Exchange) -> None:
    """Refuse a `training_step` that gives another loss than the one that burst training computes in its place."""
    kind, same = type(module), _gives_the_same_loss(module, batch, arguments)
    own = torch.tensor([same is True, same is False], dtype=torch.int64, device=batch[0].device)
    agreeing, differing = exchange.gather(own, exchange.world_size).sum(0).tolist()
    advice = "Move what else it does into `loss`, `network` or `on_after_batch_transfer`"
    if differing:
        raise UsageError(
            f"Burst training computes `loss(network(inputs), targets)`, but {kind.__name__}.training_step gives "
            f"another loss. {advice}, or use DDP."
        )
    with_loss = next((base for base in kind.__mro__ if "loss" in vars(base)), kind)
    if not agreeing and getattr(with_loss, "training_step", kind.training_step) is not kind.training_step:
        rank_zero_warn(
            f"Burst training computes `loss(network(inputs), targets)` and never calls {kind.__name__}.training_step. "
            f"{advice}."
        )


def _gives_the_same_loss(module: LightningModule, batch: Any, arguments: Sequence[Any]) -> bool | None:
    """Tried on a copy, which leaves no trace. None if that cannot run, as with a stub or an empty share."""
    device = batch[0].device
    try:
        twin: Any = copy.deepcopy(module)
        twin.trainer, twin.log = module.trainer, lambda *args, **kwargs: None
        with torch.no_grad(), state_restored(twin, device):
            staged = twin.loss(twin.network(batch[0].clone()), batch[1].clone())
        with torch.no_grad(), state_restored(twin, device):
            output = twin.training_step([part.clone() for part in batch], *arguments)
        staged, own = float(staged), float(output["loss"] if isinstance(output, Mapping) else output)
    except Exception:
        return None
    is_coarse = torch.is_autocast_enabled(device.type) or next(module.parameters()).element_size() < 4
    return math.isclose(staged, own, rel_tol=0.02 if is_coarse else 1e-4) if math.isfinite(staged) else None


def agree_on_batch(batch: Any, exchange: Exchange, device: torch.device) -> Layout:
    """How many samples each rank has loaded."""
    own = [-1, 0]
    if _is_pair(batch):
        form = [(tuple(part.shape[1:]), part.dtype) for part in batch]
        own = [len(batch[0]), zlib.crc32(repr(form).encode())]
    shares, forms = exchange.gather(torch.tensor(own, device=device), exchange.world_size, "batch").T.tolist()
    if min(shares) < 0 or not sum(shares):
        raise UsageError(
            f"Burst training needs batches of two tensors, (inputs, targets), with one row per sample; rank "
            f"{shares.index(min(shares))} has another kind. Convert them in a collate_fn or `on_before_batch_transfer`."
        )
    if len(set(forms)) > 1:
        raise UsageError("The ranks' samples differ in shape or dtype within one step. Pad them to a common shape.")
    return tuple(shares)


def _is_pair(batch: Any) -> bool:
    return (
        isinstance(batch, list | tuple)
        and len(batch) == 2
        and all(isinstance(part, Tensor) and part.dim() for part in batch)
        and len(batch[0]) == len(batch[1])
    )
