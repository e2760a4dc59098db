"""What all hosts of a job must have in common, and the refusal of a host that differs."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from litflock.common.errors import UsageError
from litflock.strategies.gossip.adapter.loaders import sample_counts
from litflock.strategies.gossip.adapter.training import TrainingRun
from litflock.strategies.gossip.net.group.end import Peers

#: Each host may have its own. The seed is the first one's, and the graph's fingerprint stands for its name.
_OWN_SETTINGS = ("timeout", "store", "fuse", "log_per_node", "seed", "graph")
_PLAIN = (bool, int, float, tuple, type(None))


def describe_model(trainer: Trainer) -> dict[str, str]:
    module = trainer.lightning_module
    tensors = [*module.named_parameters(), *module.named_buffers()]
    shapes = {f"the model's {name}": f"{list(each.shape)} of {each.dtype}" for name, each in tensors}
    return {**shapes, "the number of the model's tensors": str(len(tensors))}


def describe_training(run: TrainingRun) -> dict[str, str]:
    trainer = run.trainer
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    counts = enumerate(sample_counts(trainer) or ())
    parts: dict[str, Any] = {
        "processes": run.peers.size,
        **{f"the number of node {node}'s samples": count for node, count in counts},
        **{name: value for name, value in vars(run.settings).items() if name not in _OWN_SETTINGS},
        **{name: value for name, value in run.identity.items() if name not in _OWN_SETTINGS},
        "optimizer": [type(each).__name__ for each in trainer.optimizers],
        "optimizer_settings": [{k: v for k, v in sorted(each.items()) if isinstance(v, _PLAIN)} for each in groups],
        "scheduler": [type(config.scheduler).__name__ for config in trainer.lr_scheduler_configs],
        "batches_per_epoch": trainer.num_training_batches,
        "length": {"epochs": trainer.max_epochs, "steps": trainer.max_steps},
        "accumulation": trainer.accumulate_grad_batches,
        "validation": trainer.enable_validation and (trainer.val_check_batch, trainer.check_val_every_n_epoch),
        "log_every_n_steps": trainer.log_every_n_steps,  # type: ignore[attr-defined]
    }
    return {name: str(value) for name, value in parts.items()}


def first_difference(one: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    return next((name for name in {**one, **other} if one.get(name) != other.get(name)), None)


def refuse_differences(own: Mapping[str, str], peers: Peers) -> None:
    """Every process must call it, and all raise the same error."""
    (first_rank, first), *others = peers.all_gather((peers.rank, own))
    for rank, other in others:
        if name := first_difference(first, other):
            raise UsageError(
                f"The hosts differ in {name}: rank {first_rank} has {first.get(name, 'none')}, and rank {rank} has "
                f"{other.get(name, 'none')}. Start every host with the same model, settings and sizes of the sites."
            )
