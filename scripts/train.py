"""`litflock train`."""

import sys

from litflock.scripts.training.flags import parse
from litflock.scripts.training.launch import train
from litflock.scripts.training.processes import RankError
from litflock.scripts.training.recipes import recipe_listing
from litflock.scripts.training.world import current_world


def main(argv: list[str]) -> None:
    if "--list_recipes" in argv:
        print(recipe_listing())
        return
    config = parse(argv)
    if current_world().is_restart:
        config.resume, config.overwrite = True, False
    try:
        train(config)
    except RankError as error:
        print(f"litflock: {error}", file=sys.stderr)
        raise SystemExit(1) from None
