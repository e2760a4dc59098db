"""Under gossip the processes may belong to different owners. A callback sends them its measurements and no more."""

import re
from pathlib import Path

from lightning.pytorch import Trainer


def ranks_may_be_strangers(trainer: Trainer) -> bool:
    return getattr(trainer.strategy, "strategy_name", None) == "gossip"


def log_folder(trainer: Trainer) -> Path:
    """The Trainer's `log_dir`, which is rank 0's path. Strangers each get their own, with rank 0's version number."""
    if not ranks_may_be_strangers(trainer):
        return Path(trainer.log_dir or trainer.default_root_dir).expanduser()
    logger = trainer.logger
    own = Path((logger and (logger.log_dir or logger.save_dir)) or trainer.default_root_dir).expanduser()
    numbered = re.fullmatch(r"version_(\d+)", own.name)
    version = trainer.strategy.broadcast(int(numbered[1]) if numbered else None)
    return own.with_name(f"version_{version}") if numbered and version is not None else own
