"""What all sites of a run must have in common. Their data, batch sizes, devices, seeds and files are their own."""

import hashlib
from typing import Any

from lightning.pytorch import Trainer

from litflock.common.options import option_names
from litflock.strategies.gossip.adapter import internals
from litflock.strategies.gossip.adapter.agreement import OPTIONAL, describe_model, describe_trainer, plain_settings
from litflock.strategies.gossip.adapter.loaders.base import training_loaders
from litflock.strategies.gossip.adapter.owners import layout_of
from litflock.strategies.gossip.adapter.privacy.opacus_parts import is_private
from litflock.strategies.gossip.algorithms import Algorithm
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.options import Options

#: More names than this are compared by their digest.
_MOST_CLASSES_SHOWN = 1000


def describe_site(trainer: Trainer, options: Options, algorithm: Algorithm) -> dict[str, str]:
    parts: dict[str, Any] = {
        "the Trainer's call": trainer.state.fn and trainer.state.fn.value,
        **describe_model(trainer),
    }
    if trainer.state.fn == "fit":
        if internals.validates_by_time(trainer):
            raise UnsupportedError("Sites validate together, so val_check_interval must count batches, and not time.")
        internals.total_steps(trainer)
        layout = layout_of(trainer, as_named=True)
        schedules = [config.scheduler for config in trainer.lr_scheduler_configs]
        parts |= {
            **vars(options.exchange),
            "max_staleness": options.presence.max_staleness,
            "min_nodes": options.site and options.site.min_nodes,
            "the rule": algorithm.name,
            "the rule's options": _options_of(algorithm),
            **describe_trainer(trainer),
            "the schedule": [plain_settings(each.state_dict()) for each in schedules],
            "the schedule's interval": [(each.interval, each.frequency) for each in trainer.lr_scheduler_configs],
            "the least length": {"epochs": trainer.min_epochs, "steps": trainer.min_steps},
            "gradient clipping": (trainer.gradient_clip_val, trainer.gradient_clip_algorithm),
            "a loss scale": getattr(trainer.precision_plugin, "scaler", None) is not None,
            "the use of Opacus": is_private(trainer),
            "the trained parameters": _digest(n for n, each in layout.frozen.items() if each.requires_grad),
        }
        # A personal head is there for sites that name their classes differently.
        if not layout.personal_parameters and (classes := _class_names(trainer)) is not None:
            parts[f"the class names{OPTIONAL}"] = classes if len(classes) <= _MOST_CLASSES_SHOWN else _digest(classes)
    return {name: str(value) for name, value in parts.items()}


def _options_of(algorithm: Algorithm) -> dict[str, Any]:
    return plain_settings({name: getattr(algorithm, name, None) for name in option_names(type(algorithm)) or ()}, str)


def _class_names(trainer: Trainer) -> list[str] | None:
    for source in (*training_loaders(trainer), trainer.datamodule):  # type: ignore[attr-defined]
        while source is not None:
            if isinstance(classes := getattr(source, "classes", None), list | tuple):
                return list(map(str, classes))
            source = getattr(source, "dataset", None)
    return None


def _digest(names: Any) -> str:
    names = list(names)
    return f"{len(names)} with the digest {hashlib.sha256(repr(names).encode()).hexdigest()[:8]}"
