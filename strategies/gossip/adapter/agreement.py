"""What all hosts of a job must have in common, and the refusal of a host that differs."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from litflock.common.errors import UsageError
from litflock.strategies.gossip.adapter.loaders import sample_counts
from litflock.strategies.gossip.adapter.owners import layout_of
from litflock.strategies.gossip.adapter.training import Fit
from litflock.strategies.gossip.errors import JobMismatchError
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.living.end import LivingEnd
from litflock.strategies.gossip.net.living.member import log

#: The ending of a term's name that is compared only where both have it.
OPTIONAL = " (where there are any)"
_PLAIN = (bool, int, float, tuple, list, Counter, type(None))
_SHOWN = 160


def describe_model(trainer: Trainer) -> dict[str, str]:
    layout = layout_of(trainer, as_named=True)
    tensors = {name: entry.tensor for name, entry in layout.entries.items() if name not in layout.personal}
    shapes = {f"the model's {name}": f"{list(each.shape)} of {each.dtype}" for name, each in tensors.items()}
    return {**shapes, "the number of the model's tensors": str(len(tensors))}


def describe_trainer(trainer: Trainer) -> dict[str, Any]:
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    return {
        "optimizer": [type(each).__name__ for each in trainer.optimizers],
        "optimizer_settings": [plain_settings({**each, "params": None, "param_names": None}) for each in groups],
        "scheduler": [type(config.scheduler).__name__ for config in trainer.lr_scheduler_configs],
        "length": {"epochs": trainer.max_epochs, "steps": trainer.max_steps},
        "batches_per_epoch": trainer.num_training_batches,
        "accumulation": trainer.accumulate_grad_batches,
        "validation": trainer.enable_validation and (trainer.val_check_batch, trainer.check_val_every_n_epoch),
        "log_every_n_steps": trainer.log_every_n_steps,  # type: ignore[attr-defined]
    }


def describe_training(fit: Fit) -> dict[str, str]:
    run = fit.run
    counts = enumerate(sample_counts(run.trainer) or ())
    parts: dict[str, Any] = {
        "processes": run.channel.size,
        **{f"the number of node {node}'s samples": count for node, count in counts},
        **vars(run.options.exchange),
        **vars(run.options.presence),
        # Its fingerprint stands for the graph, whose name may be that of a file.
        **{name: value for name, value in fit.rule.identity.items() if name != "graph"},
        "sharded_checkpoints": run.options.process.sharded_checkpoints,
        **describe_trainer(run.trainer),
    }
    return {name: str(value) for name, value in parts.items()}


def plain_settings(settings: Mapping[str, Any], *also: type) -> dict[str, Any]:
    """Numbers, and lists of them. Text may be a path. How an optimizer computes its step is each process's affair."""

    def is_plain(value: Any) -> bool:
        return isinstance(value, _PLAIN + also) and all(map(is_plain, value if isinstance(value, list | tuple) else ()))

    kept = {name: value for name, value in sorted(settings.items()) if value is not None and is_plain(value)}
    return {name: value for name, value in kept.items() if name not in ("foreach", "fused", "capturable")}


def first_difference(one: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    names = (name for name in {**one, **other} if not name.endswith(OPTIONAL) or (name in one and name in other))
    return next((name for name in names if one.get(name) != other.get(name)), None)


def refuse_another_job(fit: Fit, channel: LivingEnd) -> None:
    """Before a host is let in, so that the job never notices one that is refused."""
    seeds = channel.agree("seeds", [str(channel.rank), seed := os.getenv("PL_GLOBAL_SEED")], dict)
    own = {**describe_model(fit.run.trainer), **describe_training(fit), "seed": str(fit.run.options.process.seed)}
    # The hosts of one job may be seeded differently, but each as it was before.
    own |= {
        f"rank {rank}'s seed_everything": str(seed if int(rank) == channel.rank else each)
        for rank, each in seeds.items()
    }
    refuse_another_run(own, channel)


def refuse_another_run(own: Mapping[str, str], channel: LivingEnd) -> None:
    """A process that differs from most founders ends, and the others say why. With no such majority, all end."""

    def most_common(described: list[tuple[str, dict[str, str]]]) -> dict[str, str]:
        support = [sum(not first_difference(one, other) for _, other in described) for _, one in described]
        best, terms = described[support.index(max(support))]
        for title, other in described:
            if name := first_difference(other, terms):
                sentence = _difference(name, title, other, best, terms)
                if title == channel.title or 2 * max(support) <= len(described):
                    raise JobMismatchError(f"{sentence} Start all with the same model and settings.")
                log.warning(f"{channel.title} goes on without one that differs. {sentence}")
        alike = [other for _, other in described if not first_difference(other, terms)]
        return {name: value for other in alike for name, value in other.items()}

    terms = channel.agree("terms", (channel.title, dict(own)), most_common)
    if name := first_difference(own, terms):
        sentence = _difference(name, channel.title, own, "the run", terms)
        channel.object_to(sentence)
        raise JobMismatchError(f"{sentence} It cannot join. Start it with the same script and settings.")


def _difference(name: str, title: str, own: Mapping[str, str], other_title: str, other: Mapping[str, str]) -> str:
    values = [each.get(name, "none") for each in (own, other)]
    # Of long values, show the part in which they begin to differ.
    common = next((at for at, (one, two) in enumerate(zip(*values, strict=False)) if one != two), min(map(len, values)))
    start = max(0, common - _SHOWN // 2) if max(map(len, values)) > _SHOWN else 0
    ours, theirs = (
        "..." * bool(start) + each[start:][:_SHOWN] + "..." * (len(each) > start + _SHOWN) for each in values
    )
    other_title = other_title[0].lower() + other_title[1:]
    sentence = f"{title} differs in {name.removesuffix(OPTIONAL)}: it has {ours}, and {other_title} has {theirs}."
    return "".join(filter(str.isprintable, sentence))


def refuse_differences(own: Mapping[str, str], channel: Channel) -> None:
    """Every process must call it, and all raise the same error."""
    (first_rank, first), *others = channel.all_gather("setup", (channel.rank, own))
    for rank, other in others:
        if name := first_difference(first, other):
            raise UsageError(
                f"The hosts differ in {name}: rank {first_rank} has {first.get(name, 'none')}, and rank {rank} has "
                f"{other.get(name, 'none')}. Start every host with the same model, settings and sizes of the sites."
            )
