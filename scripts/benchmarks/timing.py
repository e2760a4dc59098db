"""What the benchmarks share: a Trainer that does nothing but train, and the readings of time and memory."""

import itertools
import logging
import os
import resource
import sys
import time
import warnings
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer


def bare_trainer(**options: Any) -> Trainer:
    """Unless `options` say otherwise: one device, one epoch, and no validation, logs, checkpoints or display."""
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(
        **{"devices": 1, "max_epochs": 1, "limit_val_batches": 0, "num_sanity_val_steps": 0, **off, **options}
    )


def silence_process() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def keep_to_one_thread() -> None:
    """Without the variable, Lightning's launcher gives the process its share of the host's cores again."""
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


class StepClock(Callback):
    """From one step's end to the next, so that loading, logging and mixing all count."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())

    def seconds(self, warmup_steps: int = 1) -> list[float]:
        """Of each step after the warm-up, which is at least the first."""
        return [later - earlier for earlier, later in itertools.pairwise(self.ends[warmup_steps - 1 :])]


def peak_bytes() -> int:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
