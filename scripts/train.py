"""`litflock train`."""

from collections.abc import Sequence

from litflock.runs.config import RunConfig
from litflock.runs.flags import given_settings, run_config
from litflock.runs.launch import train
from litflock.scripts.recipes import TRAINING


def parse(argv: Sequence[str]) -> RunConfig:
    """The command's flags, with their `--config` files and recipe, as one checked configuration."""
    return run_config(given_settings(argv, TRAINING))


def main(argv: list[str]) -> None:
    if "--list_recipes" in argv:
        print(TRAINING.listing())
    else:
        train(parse(argv))
