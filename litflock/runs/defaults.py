"""The final value of each flag that follows from the others."""

from typing import Any

from lightning.pytorch import LightningModule

from litflock.catalog import DataShape, build_module, has_own_training, is_import_path, named_network
from litflock.common.errors import UsageError
from litflock.common.options import split_options
from litflock.lit_models.networks.registry import SMALL_IMAGE
from litflock.lit_models.optimizers import OPTIMIZERS
from litflock.lit_models.schedules import SCHEDULES
from litflock.runs.config import RunConfig
from litflock.runs.parts import DEFAULT_RULE
from litflock.strategies.gossip.algorithms import AlgorithmEntry, Auto, algorithm_entry
from litflock.strategies.gossip.graphs import build_topology

EPOCHS = 10
GOSSIP_BATCH = 32
BATCH = 128
#: Without a norm, LeNet-5 is at the edge of divergence with SGD's usual 0.1 and momentum.
LENET_LR = 0.05


def with_run_defaults(config: RunConfig) -> RunConfig:
    """The defaults that do not depend on the data."""
    job, optimization, arch = config.job, config.optimization, config.network.arch
    usual: dict[str, Any] = {"epochs": None if job.has_own_length else EPOCHS, "local_steps": 1}
    if not is_import_path(config.data.dataset):
        usual["batch_size"] = GOSSIP_BATCH if job.strategy == "gossip" or config.is_pooled_baseline else BATCH
    if optimization.nesterov:
        if OPTIMIZERS.canonical(optimization.optimizer or "sgd") not in ("sgd", "nesterov"):
            raise UsageError(f"--nesterov is a form of SGD, and does not go with --optimizer {optimization.optimizer}.")
        config = config.replace(optimizer="nesterov")
    if job.strategy == "gossip":
        rule = algorithm_entry(config.gossip.algorithm or DEFAULT_RULE)
        usual |= {"algorithm": DEFAULT_RULE, "local_steps": rule.local_steps}
        # To auto, no graph means that every link may be used.
        usual["graph"] = None if rule.rule is Auto or config.is_site else "ring"
        if config.split.nodes:  # A graph that is wrong or too large is refused before any data is read.
            build_topology(config.gossip.graph or "ring", config.split.nodes)
    named_network(arch)
    return config.with_defaults(**usual)


def with_module_defaults(config: RunConfig, shape: DataShape) -> RunConfig:
    """The defaults of the network and its optimizer."""
    given, is_small = config.optimization, (shape.image_size or 0) <= SMALL_IMAGE
    arch = config.network.arch or ("lenet5" if shape.image_size == 28 else "resnet20" if is_small else "resnet18")
    if has_own_training(arch):
        return config
    network, name = named_network(arch), OPTIMIZERS.canonical(given.optimizer or "sgd")
    optimizer = OPTIMIZERS[name]
    is_sgd = optimizer.momentum is not None
    usual: dict[str, Any] = {
        "lr": optimizer.lr,
        "momentum": optimizer.momentum,
        "weight_decay": 0.0,
        "schedule": "steps" if config.job.epochs or "max_steps" in config.job.trainer else "constant",
        "warmup": 0.0,
        "norm": network.norms[0 if is_small else 1] if network and network.norms else None,
    }
    if (entry := _rule_of(config)) and not entry.like_pooled:
        usual |= {"schedule": entry.schedule, "warmup": 0.0 if given.warmup_epochs else entry.warmup}
        if is_sgd:
            usual |= {"lr": entry.lr, "momentum": entry.momentum or (optimizer.momentum if name == "nesterov" else 0.0)}
        if entry.momentum_option:
            usual["momentum"] = split_options(config.gossip.algorithm or "")[1].get(
                entry.momentum_option, entry.momentum
            )
    elif network is named_network("lenet5"):
        usual["lr"] = LENET_LR if is_sgd else optimizer.lr
    else:
        usual["weight_decay"] = 5e-4 if is_small else 1e-4
    schedule = SCHEDULES.canonical(given.schedule or usual["schedule"])
    return config.with_defaults(**usual).replace(
        arch=arch, optimizer=name, nesterov=name == "nesterov", schedule=schedule
    )


def module_for(config: RunConfig, shape: DataShape) -> LightningModule:
    options = config.network.settings() | config.optimization.settings()
    arch, _ = options.pop("arch"), options.pop("nesterov")
    if has_own_training(arch):
        options = {name: value for name, value in options.items() if value != config.flags()[name].default}
    if (entry := _rule_of(config)) and entry.momentum_option and "momentum" in options:
        options["momentum"] = 0.0
    return build_module(arch, shape, **options)


def _rule_of(config: RunConfig) -> AlgorithmEntry | None:
    return algorithm_entry(config.gossip.algorithm or DEFAULT_RULE) if config.job.strategy == "gossip" else None
