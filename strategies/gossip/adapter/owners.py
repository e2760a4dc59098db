"""Which objects hold state that belongs to a node."""

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn
from torch.optim import Optimizer

from litflock.common.lightning import is_instance
from litflock.strategies.gossip.adapter.internals import HPARAMS_KEY, MODULE_KEYS, OPTIMIZER_KEYS
from litflock.strategies.gossip.adapter.special_layers import shape_quantizers
from litflock.strategies.gossip.site.attributes.reach import class_attributes
from litflock.strategies.gossip.site.attributes.sharing import is_marked
from litflock.strategies.gossip.site.attributes.tables import COPY_KEYS, Table, tables_of
from litflock.strategies.gossip.site.layout import Layout
from litflock.strategies.gossip.site.personal import Personal
from litflock.strategies.gossip.site.store import Owners

_CALLBACK_KEYS = frozenset({*dir(Callback), "log", "log_dict", *COPY_KEYS})


def runs_per_node(callback: Callback) -> bool:
    """Whether each node gets its own turn in the callback's batch and epoch hooks, with its own attributes."""
    return getattr(callback, "runs_per_node", is_instance(callback, WeightAveraging))


def _per_node_callbacks(trainer: Trainer) -> list[Callback]:
    return [callback for callback in trainer.callbacks if runs_per_node(callback)]  # type: ignore[attr-defined]


def personal_of(trainer: Trainer) -> Personal:
    return trainer.strategy._personal  # type: ignore[attr-defined]


def layout_of(trainer: Trainer, as_named: bool = False) -> Layout:
    """The module's, with no parameter trained. `as_named` leaves out what only a checkpoint or a run made personal."""
    personal = personal_of(trainer)
    return Layout({"": trainer.lightning_module}, (), Personal(personal.patterns) if as_named else personal)


def owners_of(trainer: Trainer, training: bool) -> Owners:
    steps_by_hand = training and not trainer.lightning_module.automatic_optimization
    networks = tensor_roots(trainer)
    # A tensor that a hook adds later has no place in the store, so it is kept per node as an attribute.
    stored = {id(tensor): tensor for network in networks.values() for tensor in tensors_in(network)}
    return Owners(
        networks=networks,
        optimizers=trainer.optimizers if training else [],
        schedulers=[config.scheduler for config in trainer.lr_scheduler_configs] if steps_by_hand else None,
        loss_scale=trainer.precision_plugin,
        tables=partial(attribute_tables, trainer, training, stored),
        personal=personal_of(trainer),
        prepare=partial(shape_quantizers, trainer.lightning_module),
    )


def tensor_roots(trainer: Trainer) -> dict[str, nn.Module]:
    """The module and the networks of per-node callbacks, by the prefix of their tensors' names."""
    roots: dict[str, nn.Module] = {"": trainer.lightning_module}
    for callback in _per_node_callbacks(trainer):
        networks = [value for value in vars(callback).values() if isinstance(value, nn.Module)]
        roots.update({f"[{callback.state_key}/{index}].": network for index, network in enumerate(networks)})
    return roots


def tensors_in(network: nn.Module) -> Iterator[Tensor]:
    yield from network.parameters()
    yield from network.buffers()


def callback_table(callback: Callback) -> Table:
    return Table(live=vars(callback), name=type(callback).__name__, owner=callback, shared=_CALLBACK_KEYS)


def attribute_tables(
    trainer: Trainer, training: bool, stored: dict[int, Tensor], more: Iterable[Tensor]
) -> list[Table]:
    """Where the search for a node's state starts. The module's own table comes first."""
    stored.update({id(tensor): tensor for tensor in more})
    tables = []
    for prefix, network in tensor_roots(trainer).items():
        for name, layer in network.named_modules(prefix=prefix.rstrip(".")):
            tables += _layer_tables(layer, name, stored)
    # Libraries hang state on tensors, as Opacus does its gradients per sample.
    names = {id(each): name for name, each in trainer.lightning_module.named_parameters()}
    tables += [
        Table(live=vars(tensor), name=names.get(key, "a tensor"), owner=tensor, shared=COPY_KEYS)
        for key, tensor in stored.items()
    ]
    tables += map(callback_table, _per_node_callbacks(trainer))
    if training:
        for optimizer in trainer.optimizers:
            tables += _optimizer_tables(optimizer)
        # A module that steps its scheduler by hand does so once per node.
        for config in trainer.lr_scheduler_configs:
            scheduler = config.scheduler
            tables.append(Table(live=vars(scheduler), name="scheduler", owner=scheduler, is_schedule=True))
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            tables.append(Table(live=vars(scaler), name="the loss scale", owner=scaler))
    return tables


def _layer_tables(layer: nn.Module, name: str, stored: Collection[int]) -> list[Table]:
    if name and is_marked(layer):
        return []
    if not is_instance(layer, LightningModule):
        return tables_of(layer, name, stored)
    _adopt_class_attributes(layer)
    if not isinstance(hparams := layer.hparams, dict) or is_marked(hparams):
        return tables_of(layer, name, stored, MODULE_KEYS - {HPARAMS_KEY})
    table = Table(live=hparams, name=f"{name}.hparams".lstrip("."), is_data=True)
    return [*tables_of(layer, name, stored, MODULE_KEYS), table]


def _adopt_class_attributes(module: nn.Module) -> None:
    """`outputs = []` in the class's body is meant as `self.outputs = []`, since plain Lightning has one module."""
    for key, holder in class_attributes(type(module)).items():
        if not isinstance(value := vars(holder)[key], nn.Module | nn.Parameter):
            vars(module).setdefault(key, value)


def _optimizer_tables(optimizer: Any) -> list[Table]:
    # A wrapper may hand its `state` on to the optimizer inside it.
    inner = [each for each in vars(optimizer).values() if isinstance(each, Optimizer) and each.state is optimizer.state]
    tables = [
        Table(live=vars(each), name="optimizer", owner=each, shared=OPTIMIZER_KEYS, is_schedule=True)
        for each in (optimizer, *inner)
    ]
    tables += [
        Table(live=group, name="optimizer", shared={"params"}, is_schedule=True) for group in optimizer.param_groups
    ]
    return tables
