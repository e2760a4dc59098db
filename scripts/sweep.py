"""`litflock sweep`."""

import yaml

from litflock.config.secrets import without_secrets
from litflock.scripts.recipes import SWEEPS, TRAINING
from litflock.sweeps.grid import read_grid
from litflock.sweeps.sweep import sweep


def main(argv: list[str]) -> None:
    if "--list_recipes" in argv:
        print(SWEEPS.listing())
        return
    flags = [word for word in argv if not word.startswith("--print_config")]
    grid = read_grid(flags, SWEEPS, TRAINING)
    if flags != argv:
        settings = {"grid": grid.public_axes, **without_secrets(grid.fixed | grid.own)}
        print(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), end="")
        raise SystemExit(0)
    sweep(grid)
