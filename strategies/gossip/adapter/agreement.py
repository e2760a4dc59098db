"""What all hosts of a job must have in common, and the refusal of a host that differs."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from litflock.common.errors import UsageError
from litflock.strategies.gossip.adapter.loaders import sample_counts
from litflock.strategies.gossip.adapter.training import Fit
from litflock.strategies.gossip.net.channel import Channel

_PLAIN = (bool, int, float, tuple, type(None))


def describe_model(trainer: Trainer) -> dict[str, str]:
    module = trainer.lightning_module
    tensors = [*module.named_parameters(), *module.named_buffers()]
    shapes = {f"the model's {name}": f"{list(each.shape)} of {each.dtype}" for name, each in tensors}
    return {**shapes, "the number of the model's tensors": str(len(tensors))}


def describe_training(fit: Fit) -> dict[str, str]:
    run, trainer = fit.run, fit.run.trainer
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    counts = enumerate(sample_counts(trainer) or ())
    parts: dict[str, Any] = {
        "processes": run.channel.size,
        **{f"the number of node {node}'s samples": count for node, count in counts},
        **vars(run.options.exchange),
        **vars(run.options.presence),
        # Its fingerprint stands for the graph, whose name may be that of a file.
        **{name: value for name, value in fit.rule.identity.items() if name != "graph"},
        "sharded_checkpoints": run.options.process.sharded_checkpoints,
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


def refuse_differences(own: Mapping[str, str], channel: Channel) -> None:
    """Every process must call it, and all raise the same error."""
    (first_rank, first), *others = channel.all_gather("setup", (channel.rank, own))
    for rank, other in others:
        if name := first_difference(first, other):
            raise UsageError(
                f"The hosts differ in {name}: rank {first_rank} has {first.get(name, 'none')}, and rank {rank} has "
                f"{other.get(name, 'none')}. Start every host with the same model, settings and sizes of the sites."
            )
