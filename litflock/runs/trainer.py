"""A Trainer and its strategy from a run's settings."""

import typing
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy

from litflock.common.checkpoints import AtomicCheckpointIO
from litflock.common.registry import Registry
from litflock.config.parser import CommandParser
from litflock.launching.group import device_of_rank
from litflock.launching.lightning import plain_trainer
from litflock.launching.world import World
from litflock.power.config import numbers
from litflock.runs import gossip
from litflock.runs.config import RunConfig
from litflock.runs.parts import JobConfig
from litflock.strategies import BalancedDDPStrategy, BurstParallelStrategy

_NEVER = 10**9


class _LaunchedJob(TorchElasticEnvironment):
    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Gossip allows unequal hosts, and a task of srun may see only one of its host's GPUs."""


def build_strategy(config: RunConfig, world: World) -> Any:
    name, timeout, burst = config.job.strategy, timedelta(seconds=config.job.timeout), config.burst
    if name == "gossip":
        return gossip.build_strategy(config)
    if name == "ddp":
        return DDPStrategy(timeout=timeout, gradient_as_bucket_view=True)
    if name == "balanced":
        shares = "auto" if config.energy.shares in (None, "auto") else numbers("shares", config.energy.shares)
        return BalancedDDPStrategy(shares, timeout=timeout, gradient_as_bucket_view=True)  # type: ignore[arg-type]
    if name == "burst":
        strategy = BurstParallelStrategy(
            burst.plan or "auto", widths=burst.widths, amplification=burst.amplification, timeout=timeout
        )
        strategy.check_devices(world.size)
        return strategy
    return "auto"


def trainer_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Check `--trainer.NAME` against the Trainer's signature, and build the objects that it names."""
    hints = typing.get_type_hints(Trainer.__init__) if given else {}
    known = Registry("Trainer argument", {name: hint for name, hint in hints.items() if name != "return"})
    parser = CommandParser(prog="litflock train")
    given = {known.canonical(name): value for name, value in given.items()}
    for name in given:
        parser.add_argument(f"--trainer.{name}", type=known[name])
    built = parser.instantiate(parser.parse_object({"trainer": given})).trainer if given else {}
    return {name: built[name] for name in given}


def build_trainer(
    job: JobConfig,
    world: World,
    strategy: Any,
    arguments: Mapping[str, Any],
    callbacks: Sequence[Callback],
    loggers: Sequence[Logger],
) -> Trainer:
    """`arguments` are the user's own. Their callbacks, loggers and plug-ins join the command's."""
    own_plugins = _listed(arguments.get("plugins"))
    usual = {
        CheckpointIO: AtomicCheckpointIO(),
        ClusterEnvironment: _LaunchedJob() if world.launcher == "torchrun" else LightningEnvironment(),
    }
    plugins = [plugin for kind, plugin in usual.items() if not any(isinstance(own, kind) for own in own_plugins)]
    shares_index = job.accelerator == "cuda" and torch.cuda.device_count() < job.devices
    if shares_index:
        strategy.parallel_devices = [device_of_rank("cuda")] * job.devices
    settings = {
        "max_epochs": job.epochs or -1,
        "check_val_every_n_epoch": job.val_every or _NEVER,
        "num_sanity_val_steps": 0,
        "default_root_dir": job.out,
        **arguments,
        "accelerator": job.accelerator,
        "devices": 1 if shares_index else job.devices,
        "num_nodes": -(-world.size // world.local_size),
        "strategy": strategy,
        "callbacks": [*_listed(arguments.get("callbacks")), *callbacks],
        "logger": arguments.get("logger") is not False and [*loggers, *_listed(arguments.get("logger"))],
        "plugins": [*plugins, *own_plugins],
        # The command's own callbacks follow these three.
        "enable_checkpointing": True,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return plain_trainer(**settings)


def _listed(value: Any) -> list[Any]:
    return [] if value is None or isinstance(value, bool) else list(value) if isinstance(value, list) else [value]
