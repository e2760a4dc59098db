"""Lightning as a command uses it: quiet, with short errors, and with the exit status that a scheduler expects."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from litflock.common.errors import UsageError
from litflock.config.secrets import shown
from litflock.launching.signals import TERMINATED

#: Advice that is wrong for this command, or that its user cannot act on.
_NOISE = (
    ".*does not have many workers.*",
    ".*is smaller than the logging interval.*",
    ".*treespec, LeafSpec.*",
    ".*GPU available but not used.*",
    ".*`srun` command is available.*",
    ".*defined a `validation_step` but have no `val_dataloader`.*",
)


def choose_accelerator(name: str) -> str:
    """`auto` is CUDA where there is one, and otherwise the CPU."""
    if name in ("cuda", "gpu") and not torch.cuda.is_available():
        raise UsageError("torch finds no CUDA device here. Use --accelerator cpu.")
    return name if name not in ("auto", "gpu") else "cuda" if torch.cuda.is_available() else "cpu"


def plain_trainer(**settings: Any) -> Trainer:
    """A Trainer that writes and shows nothing unless `settings` ask for it. What it refuses is a `UsageError`."""
    silent: dict[str, Any] = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    try:
        return Trainer(**silent | settings)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UsageError(" ".join(str(error).split())) from None


def fit(trainer: Trainer, module: LightningModule, data: LightningDataModule, checkpoint: Any) -> None:
    try:
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint)
    except MisconfigurationException as error:
        raise UsageError(" ".join(str(error).split())) from None
    except SIGTERMException:  # Under a caller's own handler, Lightning would exit with status 0.
        raise SystemExit(TERMINATED) from None


@contextlib.contextmanager
def quiet_lightning(*also: str) -> Iterator[None]:
    """Drop Lightning's chatter and the warnings that match `also`. Print others without their place in the source."""
    names = ("lightning.pytorch", "lightning.fabric")
    levels = {name: logging.getLogger(name).level for name in names}
    format_warning = warnings.formatwarning
    with warnings.catch_warnings():
        warnings.formatwarning = lambda message, *_, **__: f"litflock: warning: {shown(message)}\n"
        for message in (*_NOISE, *also):
            warnings.filterwarnings("ignore", message)
        for name in names:
            logging.getLogger(name).setLevel(logging.WARNING)
        try:
            yield
        finally:
            warnings.formatwarning = format_warning
            for name, level in levels.items():
                logging.getLogger(name).setLevel(level)
