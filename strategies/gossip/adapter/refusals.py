"""What gossip cannot do right is refused before training starts, with the reason."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelPruning
from lightning.pytorch.callbacks import StochasticWeightAveraging as LegacyAveraging
from lightning.pytorch.plugins.precision import MixedPrecision
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn, optim
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer

from litflock.common.lightning import is_instance, overrides
from litflock.strategies.gossip.adapter.owners import layout_of
from litflock.strategies.gossip.adapter.privacy.opacus_parts import is_private
from litflock.strategies.gossip.adapter.privacy.refusals import check_privacy
from litflock.strategies.gossip.algorithms import Algorithm
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.site.layout import Layout
from litflock.strategies.gossip.site.optimizers import parameters_of

_OPTIMIZERS = {
    ZeroRedundancyOptimizer: "splits its state over a process group of its own. Use the plain optimizer",
    PostLocalSGDOptimizer: "averages over all processes by itself. Use the plain optimizer with local_steps",
}
#: What serves in their place where each node has a model of its own.
_NEED_ONE_MODEL = {
    LegacyAveraging: "WeightAveraging",
    ModelPruning: "pruning before or after fit",
    optim.LBFGS: "SGD or Adam",
    optim.SparseAdam: "Adam",
    nn.SyncBatchNorm: "BatchNorm, with sync_batchnorm off",
}


def check_module(trainer: Trainer) -> None:
    module = trainer.lightning_module
    for step in (module.training_step, module.validation_step, module.test_step):
        if step is not None and is_param_in_hook_signature(step, "dataloader_iter", explicit=True):
            raise UnsupportedError("A step that takes dataloader_iter cannot be run per node. Let it take a batch.")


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
    personal = set(layout_of(trainer).personal_parameters.values())
    check_parameters(trainer, [p for p in parameters_of(trainer.optimizers) if p.requires_grad and p not in personal])
    plugin = trainer.precision_plugin
    if getattr(plugin, "scaler", None) is not None and overrides(plugin, MixedPrecision, "optimizer_step"):
        raise UnsupportedError(
            f"{type(plugin).__name__} has an optimizer_step of its own and a loss scale, but gossip must undo the "
            "scale before the nodes exchange. Use bf16-mixed, or move the code to on_before_optimizer_step."
        )
    if algorithm.needs_gradients and not trainer.lightning_module.automatic_optimization:
        raise UnsupportedError(
            f"The rule {algorithm.name!r} works on the gradients, which manual optimization keeps to itself. "
            "Use 'auto', 'relay', or 'dsgd' without overlap."
        )


def check_parameters(trainer: Trainer, exchanged: Sequence[Tensor]) -> None:
    own = set(trainer.lightning_module.parameters())
    layout = layout_of(trainer)
    personal = set(layout.personal_parameters.values())
    # Personal layers may train alone for a while, as a head does before its backbone is unfrozen.
    may_come = layout.frozen and any(
        each.requires_grad and each in personal for each in parameters_of(trainer.optimizers)
    )
    if not (exchanged or (may_come and getattr(trainer.precision_plugin, "scaler", None) is None)):
        raise UnsupportedError(
            "No parameter is trained by all nodes. Return an optimizer from configure_optimizers, and leave some of "
            "its parameters out of `personal`."
        )
    if not own.issuperset(each for each in parameters_of(trainer.optimizers) if each.requires_grad):
        raise UnsupportedError(
            "An optimizer holds a tensor that is no parameter of the module. Make it an nn.Parameter. In mid-run, make "
            "a new layer in a callback, since the module's own hooks would make one for each node."
        )
    dtypes = {parameter.dtype for parameter in exchanged}
    if len(dtypes) > 1 or any(each.is_complex() for each in exchanged):
        found = " and ".join(sorted(map(str, dtypes)))
        raise UnsupportedError(
            f"The trained parameters are {found}, but gossip needs one real dtype. Convert the module."
        )


def check_need_of_one_model(trainer: Trainer, layout: Layout, algorithm: Algorithm) -> None:
    """For a job of several nodes, once the rule has made its choice."""
    module: LightningModule = trainer.lightning_module
    if layout.personal_parameters and is_private(trainer):
        raise UnsupportedError("Opacus clips all layers by one norm, personal ones too. Leave one of the two out.")
    if any(isinstance(each, optim.LBFGS) for each in trainer.optimizers) and (
        layout.personal_parameters or is_private(trainer) or not module.automatic_optimization
    ):
        raise UnsupportedError(
            "LBFGS needs the loss of one model on all data, which the nodes do not have with personal layers, Opacus "
            "or manual optimization. Leave those out, or use SGD or Adam."
        )
    if layout.personal_parameters:
        reason = "treats the layers of one model alike, and personal ones differ. Leave one of the two out"
        _refuse_any(trainer.callbacks, dict.fromkeys((LegacyAveraging, ModelPruning), reason))  # type: ignore[attr-defined]
    if algorithm.pools_gradients:
        return
    syncs_batch_norm = getattr(trainer.strategy, "_layer_sync", None) is not None
    things = (*trainer.callbacks, *trainer.optimizers, *module.modules())  # type: ignore[attr-defined]
    for kind, instead in _NEED_ONE_MODEL.items():
        if any(is_instance(each, kind) for each in things) or (syncs_batch_norm and kind is nn.SyncBatchNorm):
            raise UnsupportedError(
                f"{kind.__name__} needs one model, but under the rule {algorithm.name!r} with these options each "
                f"node has its own. Name no rule and no graph, or use {instead}."
            )
