"""What gossip cannot do right is refused before training starts, with the reason."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning, BatchSizeFinder, LearningRateFinder, ModelPruning
from lightning.pytorch.callbacks import StochasticWeightAveraging as LegacyAveraging
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import nn, optim
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer

from litflock.common.lightning import is_instance
from litflock.strategies.gossip.adapter.privacy.refusals import check_privacy
from litflock.strategies.gossip.algorithms import Algorithm
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.site.optimizers import parameters_of

_CALLBACKS = {
    LegacyAveraging: "replaces the scheduler and the weights of one model. Use WeightAveraging instead",
    BaseFinetuning: "changes which parameters are trained. Run one fit per phase instead",
    ModelPruning: "replaces parameters during the run. Prune before or after fit instead",
    LearningRateFinder: "rewinds one model. Run the search on a single device first",
    BatchSizeFinder: "rewinds one model. Run the search on a single device first",
}
_OPTIMIZERS = {
    optim.LBFGS: "evaluates the loss many times per step, which the nodes cannot do in lockstep. Use SGD or Adam",
    optim.SparseAdam: "needs sparse gradients, but whole models are exchanged. Use Adam",
    ZeroRedundancyOptimizer: "assumes that all processes hold the same weights. Use the plain optimizer",
    PostLocalSGDOptimizer: "averages over all processes by itself. Use the plain optimizer with local_steps",
}


def check_module(trainer: Trainer) -> None:
    module = trainer.lightning_module
    for name, layer in module.named_modules():
        if isinstance(layer, nn.SyncBatchNorm):
            raise UnsupportedError(f"{name} is a SyncBatchNorm, but gossip nodes share no statistics. Use BatchNorm.")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            raise UnsupportedError(f"{name} has sparse gradients, but gossip exchanges whole models. Set sparse=False.")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise UnsupportedError("The module has lazy parameters. Run one batch through it before `fit`.")
    for step in (module.training_step, module.validation_step, module.test_step):
        if step is not None and is_param_in_hook_signature(step, "dataloader_iter", explicit=True):
            raise UnsupportedError("A step that takes dataloader_iter cannot be run per node. Let it take a batch.")


def check_callbacks(trainer: Trainer) -> None:
    _refuse_any(trainer.callbacks, _CALLBACKS)  # type: ignore[attr-defined]


def check_callbacks_without_group(trainer: Trainer, may_lose_hosts: bool) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        needs_all = may_lose_hosts and getattr(callback, "needs_every_process", False)
        if needs_all or getattr(callback, "needs_process_group", False):
            option = "on_failure='continue'" if may_lose_hosts else "max_staleness"
            raise UnsupportedError(
                f"{type(callback).__name__} needs all processes in step, which {option} does not promise. "
                "Leave one of the two out."
            )


def _refuse_any(things: Iterable[object], reasons: Mapping[Any, str]) -> None:
    for thing in things:
        for kind, reason in reasons.items():
            if is_instance(thing, kind):
                raise UnsupportedError(f"{type(thing).__name__} does not work under gossip: it {reason}.")


def check_training(trainer: Trainer, algorithm: Algorithm) -> None:
    _refuse_any(trainer.optimizers, _OPTIMIZERS)
    check_privacy(trainer)
    module = trainer.lightning_module
    own = {id(parameter) for parameter in module.parameters()}
    trained = [parameter for parameter in parameters_of(trainer.optimizers) if parameter.requires_grad]
    if not trained:
        raise UnsupportedError("No parameter is trained. Return an optimizer from configure_optimizers.")
    if any(id(parameter) not in own for parameter in trained):
        raise UnsupportedError(
            "An optimizer holds a tensor that is no parameter of the module. Make it an nn.Parameter."
        )
    dtypes = {parameter.dtype for parameter in trained}
    if len(dtypes) > 1 or trained[0].is_complex():
        found = " and ".join(sorted(map(str, dtypes)))
        raise UnsupportedError(
            f"The trained parameters are {found}, but gossip needs one real dtype. Convert the module."
        )
    if algorithm.needs_gradients and not module.automatic_optimization:
        raise UnsupportedError(
            f"The rule {algorithm.name!r} works on the gradients, which manual optimization keeps to itself. "
            "Use 'auto', 'relay', or 'dsgd' without overlap."
        )
