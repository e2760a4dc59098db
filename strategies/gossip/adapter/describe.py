"""What a rule is told of the Trainer's optimizer and of the run."""

from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch.optim import SGD, Optimizer

from litflock.common.lightning import overrides
from litflock.strategies.gossip.adapter.internals import total_steps
from litflock.strategies.gossip.adapter.loaders import sample_counts
from litflock.strategies.gossip.adapter.privacy.opacus_parts import is_private, opacus_classes
from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.algorithms import Setup
from litflock.strategies.gossip.algorithms.local import LocalOptimizer
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.graphs import Topology


def describe_run(run: Run, graph: Topology, names_graph: bool, resumed_settings: dict[str, Any] | None) -> Setup:
    """All but what follows from the layout. It refuses options that do not go with the module or the graph."""
    trainer, exchange, presence = run.trainer, run.options.exchange, run.options.presence
    is_manual, dtype = not trainer.lightning_module.automatic_optimization, run.nodes.tensors.x.dtype
    if run.presence.sample_size and run.channel.size > 1 and is_manual:
        raise UnsupportedError(
            "With participation below 1, a process may sit a round out, and manual optimization would leave its "
            "step count behind. Use one process, or automatic optimization."
        )
    if presence.max_staleness and graph.period != 1:
        raise UnsupportedError(
            "max_staleness needs fixed neighbours, to mix with their last message. Use a fixed graph."
        )
    has_hooks = overrides(trainer.lightning_module, LightningModule, "on_after_backward", "on_before_optimizer_step")
    return Setup(
        topology=graph.with_averaging_rate(exchange.averaging_rate),
        averaging_rate=exchange.averaging_rate,
        local_steps=exchange.local_steps,
        optimizer=replace(describe_optimizer(trainer.optimizers[0], is_manual), has_gradient_hooks=has_hooks),
        total_steps=total_steps(trainer),
        sample_counts=sample_counts(trainer),
        participants=run.presence.sample_size,
        seed=run.position.seed,
        resumed_settings=resumed_settings,
        half_dtype=exchange.message_dtype or (dtype if dtype.itemsize == 2 else None),
        narrows_messages=exchange.message_dtype is not None,
        graph_may_change=presence.graph_may_change,
        max_staleness=presence.max_staleness,
        names_graph=names_graph,
        is_private=is_private(trainer),
    )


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
        is_stock=type(optimizer) is getattr(torch.optim, name, None) and not has_hooks and name != "LBFGS",
        is_manual=is_manual,
        has_weight_decay=any(group.get("weight_decay") for group in groups),
        momentum_decay=max(float(group.get("betas", [group.get("momentum") or 0])[0] or 0) for group in groups),
        **fields,
    )
