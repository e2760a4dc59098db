"""Which settings a resumed run may change."""

from collections.abc import Mapping
from typing import Any

from litflock.common.errors import UsageError
from litflock.common.options import split_options
from litflock.config.secrets import without_secrets
from litflock.launching.group import from_every_rank
from litflock.runs.config import RunConfig
from litflock.strategies.gossip.graphs import GRAPHS

_FIXED_TRAINER_ARGUMENTS = (
    *("precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"),
    *("limit_train_batches", "overfit_batches", "sync_batchnorm"),
)


class ResumeError(UsageError):
    """The flags or the folder do not describe the run that is to be continued."""


def fixed_settings(settings: Mapping[str, Any], processes: int) -> dict[str, Any]:
    """What must stay the same for a checkpoint to be continued. A secret may change, and is not among it."""
    settings = without_secrets(settings)
    fixed = {
        name: settings[name]
        for name, flag in RunConfig.flags().items()
        if name in settings and flag.affects == "result"
    }
    fixed |= {f"trainer.{name}": settings["trainer"].get(name) for name in _FIXED_TRAINER_ARGUMENTS}
    if not settings["nodes"] and settings["batch_size"]:
        fixed["global_batch"] = fixed.pop("batch_size") * processes
    return fixed


def stored_choices(fixed: Mapping[str, Any]) -> dict[str, Any]:
    """What a gossip run keeps unless a flag names another. Every rank calls it, and one with no checkpoint is told."""
    own = {name: fixed.get(name) for name in ("algorithm", "graph", "nodes")} if fixed else {}
    # Any other graph is a path, which stays on its host.
    is_named = split_options(own.get("graph") or "")[0] in GRAPHS
    heard = from_every_rank({name: value for name, value in own.items() if name != "graph" or is_named})
    return own or next(filter(None, heard), {})


def planned_length(settings: Mapping[str, Any]) -> tuple[Any, ...]:
    return settings["epochs"], settings["trainer"].get("max_steps"), settings["trainer"].get("max_time")


def refuse_changes(saved: Mapping[str, Any], now: Mapping[str, Any], folder: object, processes: int) -> None:
    # A flag that the checkpoint's release did not have is no change.
    changed = [name for name in saved if name in now and saved[name] != now[name]]
    if changed == ["global_batch"]:
        share, rest = divmod(saved["global_batch"], processes)
        fix = "a number of processes that divides it" if rest else f"--batch_size {share}"
        raise ResumeError(
            f"The run in {folder} has a global batch of {saved['global_batch']}, but these flags give "
            f"{now['global_batch']}. Resume it with {fix}."
        )
    if changed:
        # Many other settings follow from these, so a change in one of them says it all.
        named = [name for name in changed if name in ("strategy", "dataset", "arch", "algorithm")] or changed
        listed = ", ".join(f"--{name} {saved[name]} (now {now[name]})" for name in named if name != "global_batch")
        raise ResumeError(
            f"The run in {folder} was started with {listed}. Resume it as it was, or choose another --out."
        )
