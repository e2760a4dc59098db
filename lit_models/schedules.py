"""Learning-rate schedules by name. Each is a function of the optimizer step alone, so a resume is exact."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from litflock.common.errors import UsageError
from litflock.common.registry import Registry


@dataclass(frozen=True)
class RunLength:
    """Lengths in optimizer steps."""

    total: float
    epoch: float
    warmup: int


@dataclass(frozen=True)
class Schedule:
    """The factor on the learning rate at a step, and which lengths it must know."""

    factor: Callable[[int, RunLength], float]
    needs_total: bool = False
    needs_epoch: bool = False


def _constant(step: int, run: RunLength) -> float:
    return 1.0


def _two_cuts(step: int, run: RunLength) -> float:
    return 0.1 ** ((step >= 0.5 * run.total) + (step >= 0.75 * run.total))


def _cut_every_30_epochs(step: int, run: RunLength) -> float:
    return 0.1 ** (step // (30 * run.epoch))


def _cosine(step: int, run: RunLength) -> float:
    progress = (step - run.warmup) / max(1, run.total - run.warmup)
    return 0.5 * (1 + math.cos(math.pi * min(max(progress, 0), 1)))


SCHEDULES: Registry[Schedule] = Registry(
    "schedule",
    {
        "constant": Schedule(_constant),
        "steps": Schedule(_two_cuts, needs_total=True),
        "imagenet": Schedule(_cut_every_30_epochs, needs_epoch=True),
        "cosine": Schedule(_cosine, needs_total=True),
    },
    aliases={"none": "constant", "step": "steps", "multistep": "steps", "gossip": "steps"},
)


def check_warmup(warmup: float, warmup_epochs: float) -> None:
    if not 0 <= warmup <= 1:
        raise UsageError(f"warmup is a share of the run, from 0 to 1, not {warmup}. For epochs, set warmup_epochs.")
    if not 0 <= warmup_epochs < math.inf:
        raise UsageError(f"warmup_epochs must be at least 0, not {warmup_epochs}.")
    if warmup and warmup_epochs:
        raise UsageError("Both warmup and warmup_epochs are set. Keep one.")


def named_scheduler(
    name: str, optimizer: Optimizer, trainer: Trainer, warmup: float = 0.0, warmup_epochs: float = 0.0
) -> LambdaLR:
    """The scheduler for this trainer's run, to be stepped after every optimizer step."""
    schedule = SCHEDULES[name]
    total = _total_steps(trainer) if schedule.needs_total or warmup else 0
    epoch = _epoch_steps(trainer) if schedule.needs_epoch or warmup_epochs else 0
    run = RunLength(total, epoch, warmup=round(warmup * total + warmup_epochs * epoch))
    return LambdaLR(optimizer, partial(_warmed_up, schedule, run))


def _warmed_up(schedule: Schedule, run: RunLength, step: int) -> float:
    return schedule.factor(step, run) * min(1.0, (step + 1) / max(1, run.warmup))


def _total_steps(trainer: Trainer) -> float:
    total = trainer.estimated_stepping_batches
    if not 0 <= total < math.inf:
        raise UsageError("This schedule must know the run's length. Set the Trainer's max_steps, or use 'constant'.")
    return total


def _epoch_steps(trainer: Trainer) -> int:
    if trainer.train_dataloader is None:
        trainer.fit_loop.setup_data()
    if math.isinf(trainer.num_training_batches):
        raise UsageError("This schedule counts epochs, but the data has no length. Set limit_train_batches.")
    return max(1, math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches))
