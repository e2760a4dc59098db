"""What both callbacks do across ranks: exchange small values, share out the devices, warn once and log."""

import hashlib
import json
import re
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer

from litflock.callbacks.energy.devices import Gpu, gpus_of_rank, visible_gpus
from litflock.callbacks.energy.errors import DeviceError
from litflock.common.errors import UsageError
from litflock.common.sample_counts import SampleCounter

WITHOUT_GPU = "The run goes on, with no GPU energy figures and no change of power limits."
# From the first word with a slash to the last, since a path may have spaces.
_PATHS = re.compile(r"\S*[/\\](.*[/\\])?\S*")
_warned: "weakref.WeakKeyDictionary[Trainer, set[str]]" = weakref.WeakKeyDictionary()


def gather(trainer: Trainer, value: Any) -> list[Any]:
    """Every rank's JSON-like `value`, through the strategy and on its device."""
    text = json.dumps(value).encode()
    if trainer.world_size == 1:
        return [json.loads(text)]
    strategy, device = trainer.strategy, trainer.strategy.root_device
    longest = int(strategy.reduce(torch.tensor(len(text), device=device), reduce_op="max"))
    # A sum of one row per rank, because `strategy.all_gather` makes torch warn of a deprecation.
    rows = torch.zeros(trainer.world_size, longest, dtype=torch.uint8)
    rows[trainer.global_rank] = torch.tensor(list(text.ljust(longest)), dtype=torch.uint8)
    return [json.loads(bytes(row)) for row in strategy.reduce(rows.to(device), reduce_op="sum").tolist()]


def first_problem(trainer: Trainer, problem: str | None) -> str | None:
    """The problem of the lowest rank that has one, on every rank. Only its own rank sees the paths in it."""
    problems = gather(trainer, problem and _PATHS.sub("...", problem))
    problems[trainer.global_rank] = problem
    return next(filter(None, problems), None)


def first_users(trainer: Trainer, names: Iterable[str]) -> set[str]:
    """Those of this rank's devices that no lower rank uses, so that each device is counted once."""
    own = {hashlib.sha256(name.encode()).hexdigest(): name for name in names}  # a name tells of its host
    used = gather(trainer, list(own))
    return {own[digest] for digest in set(own).difference(*used[: trainer.global_rank])}


def warn_once(trainer: Trainer, message: str) -> None:
    """One warning per trainer, however many ranks and callbacks have the same to say."""
    said = _warned.setdefault(trainer, set())
    if trainer.is_global_zero and message not in said:
        warnings.warn(message, stacklevel=2)
    said.add(message)


def without_gpu(problem: str) -> str:
    return f"{problem} {WITHOUT_GPU}"


def log(trainer: Trainer, metrics: Mapping[str, float]) -> None:
    """Send figures that are the same on all ranks to the loggers and to `callback_metrics`."""
    trainer.callback_metrics.update({key: torch.tensor(value, dtype=torch.float64) for key, value in metrics.items()})
    if metrics:
        for logger in trainer.loggers:
            logger.log_metrics({**metrics, "epoch": trainer.current_epoch}, step=trainer.global_step)


def samples_in(batch: Any, loader: object = None) -> int:
    """0 where the batch does not tell."""
    return SampleCounter(loader)(batch) or 0


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@dataclass
class JobGpus:
    """`own` are those that this rank answers for. `problem` says why some rank cannot measure its GPU."""

    visible: list[Gpu] = field(default_factory=list)
    own: list[Gpu] = field(default_factory=list)
    problem: str | None = None

    def close(self) -> None:
        for gpu in self.visible:
            gpu.close()


def find_gpus(trainer: Trainer, indices: Sequence[int] | None) -> JobGpus:
    """All ranks call this. Either every rank's GPUs can be measured, or none is: a part would pass for the whole."""
    found, used, mistake = JobGpus(), [], None
    try:
        found.visible = visible_gpus()
        used = gpus_of_rank(found.visible, trainer.strategy.root_device, indices)
        for gpu in used:
            gpu.joules()
    except DeviceError as error:
        found.problem = str(error)
    except UsageError as error:
        mistake = str(error)
    if mistake := first_problem(trainer, mistake):
        raise UsageError(mistake)
    if problem := first_problem(trainer, found.problem):
        found.close()
        return JobGpus(problem=problem)
    mine = first_users(trainer, (gpu.uuid for gpu in used))
    found.own = [gpu for gpu in used if gpu.uuid in mine]
    return found
