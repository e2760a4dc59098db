"""The logger through which a command's Trainer reaches wandb."""

from argparse import Namespace
from typing import Any

from lightning.pytorch.loggers import WandbLogger
from typing_extensions import override

from litflock.config.secrets import without_secrets


class DiscreetWandbLogger(WandbLogger):
    """Lightning adds the saved arguments of a user's module and data module to the run's configuration."""

    @override
    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        super().log_hyperparams(without_secrets(params))
