"""A sweep's flags, files and recipe as a grid of settings for `litflock train`."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from litflock.common.errors import UsageError
from litflock.common.registry import Registry
from litflock.config.fields import Config, flag
from litflock.config.files import folded_name, read_settings
from litflock.config.parser import CommandParser, command_parser, split_off
from litflock.config.recipes import Recipes
from litflock.config.secrets import remember_secrets, without_secrets
from litflock.launching.processes import MAX_THREADS
from litflock.runs.config import RunConfig
from litflock.runs.flags import given_settings, run_config

MAX_CELLS = 2000
DESCRIPTION = """Train over a grid of settings and compare the runs. Run again, it continues where it stopped.
Every flag of `litflock train` applies to all cells. --recipe also takes those that --list_recipes names."""
_EXAMPLE = "Write --grid devices=1,2 batch_size=32,128, or in a file `grid: {devices: [1, 2]}`."


@dataclass(frozen=True, kw_only=True)
class SweepConfig(Config):
    """The flags of the sweep as a whole, which no cell gets as they are."""

    out: str = flag("runs/sweep", "The sweep's folder.")
    overwrite: bool = flag(False, "Replace the sweep under --out.")
    resume: bool = flag(False, "Continue the sweep under --out, as it does without this flag.")
    wandb_name: str | None = flag(None, "Of the last run, which has the tables.")
    threads: int | None = flag(
        None, "Per process. By default as many as fit in the largest cell.", low=1, high=MAX_THREADS
    )
    oversubscribe: bool = flag(False, "Also run cells that need more CPU cores than there are.")


@dataclass(frozen=True)
class Grid:
    #: The values of each setting that varies.
    axes: dict[str, list[Any]]
    #: The settings that were given for all cells.
    fixed: dict[str, Any]
    #: What was given of `SweepConfig`.
    own: dict[str, Any]
    #: Those that a cell's `recipe` may name.
    recipes: Recipes

    def points(self) -> list[dict[str, Any]]:
        return [dict(zip(self.axes, values, strict=True)) for values in itertools.product(*self.axes.values())]

    @property
    def public_axes(self) -> dict[str, list[Any]]:
        """As tables and figures show them."""
        return {name: _public_values(name, values) for name, values in self.axes.items()}

    def config_at(self, point: Mapping[str, Any]) -> RunConfig:
        return run_config(given_settings(as_flags({**self.fixed, **point}), self.recipes))


def read_grid(argv: Sequence[str], sweep_recipes: Recipes, training_recipes: Recipes) -> Grid:
    """A flag overrides --config, which overrides --recipe. So does a single value an earlier axis."""
    parser = command_parser("sweep", DESCRIPTION)
    parser.add_argument("--grid", metavar="NAME=A,B", nargs="+", help="Each setting that varies, with its values.")
    parser.add_flags({**SweepConfig.flags(), **RunConfig.flags()})
    files, rest = split_off(argv, "--config", "+")
    axis_words, rest = split_off(rest, "--grid", "+")
    typed = parser.parse_args(rest, defaults=False).as_dict()
    typed["grid"] = _typed_axes(axis_words)
    layers = [*(parser.settings_in(file, "configuration") for file in files), typed]
    _expand_recipe(parser, layers, sweep_recipes, training_recipes)
    remember_secrets(layers)

    axes: dict[str, list[Any]] = {}
    fixed: dict[str, Any] = {}
    for layer in layers:
        own_axes = _axes(parser, layer.pop("grid", None) or {})
        own_fixed = dict(_typed(parser, name, value) for name, value in _flat(layer).items() if value is not None)
        if both := sorted(own_axes.keys() & own_fixed.keys()):
            raise UsageError(f"{both[0]} has a single value and is in the grid too. Remove one of them.")
        axes = {name: values for name, values in axes.items() if name not in own_fixed} | own_axes
        fixed = {name: value for name, value in fixed.items() if name not in own_axes} | own_fixed
    if not axes:
        raise UsageError(f"Nothing varies. {_EXAMPLE}")
    if (cells := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise UsageError(f"The grid has {cells:,} cells, over the limit of {MAX_CELLS:,}. Split it.")
    own = {name: fixed.pop(name) for name in SweepConfig.flags() if name in fixed}
    return Grid(axes, fixed, own, training_recipes)


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    return [f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in settings.items()]


def point_name(point: Mapping[str, Any]) -> str:
    """A folder's name, which no other point has, and which does not depend on the order of the axes."""
    exact = ",".join(f"{name}={value}" for name, value in sorted(point.items()))
    safe = re.sub(r"[^a-z0-9_.,=-]+", "_", exact.lower())[:100]
    return safe if safe == exact else f"{safe}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"


def _expand_recipe(parser: CommandParser, layers: list[dict[str, Any]], sweeps: Recipes, trainings: Recipes) -> None:
    """Put a sweep's recipe under the layers. A training recipe stays a setting of the cells."""
    layer = next((layer for layer in reversed(layers) if layer.get("recipe")), None)
    if layer is None:
        return
    name = str(layer["recipe"])
    if not Path(name).suffix.lower().endswith(("ml", "json")):
        Registry("recipe", {**sweeps, **trainings}).canonical(name)
    path = sweeps[name] if name in sweeps else trainings.path(name)
    if "grid" in map(str.lower, read_settings(path, "recipe")):
        del layer["recipe"]
        layers.insert(0, parser.settings_in(path, "recipe"))


def _typed_axes(words: Sequence[str]) -> dict[str, str]:
    axes: dict[str, str] = {}
    for word in words:
        name, equals, values = word.partition("=")
        if not equals or name in axes:
            raise UsageError(f"Cannot read {word!r} in --grid, or its name comes twice. {_EXAMPLE}")
        axes[name] = values
    return axes


def _axes(parser: CommandParser, written: Any) -> dict[str, list[Any]]:
    if not isinstance(written, Mapping):
        raise UsageError(f"The grid must map names to lists of values. {_EXAMPLE}")
    axes: dict[str, list[Any]] = {}
    for name, values in _flat(written).items():
        if isinstance(values, str):
            # A comma before `key=` continues a value with options, as in ring:drop_links=0.1,seed=3.
            values = [value.strip() for value in re.split(r",(?!\s*[\w-]+\s*=)", values.strip("[]")) if value.strip()]
        if values is None or values == []:
            raise UsageError(f"The grid has no values for {name}. {_EXAMPLE}")
        pairs = [_typed(parser, name, value) for value in (values if isinstance(values, list) else [values])]
        name, typed = pairs[0][0], [value for _, value in pairs]
        if name in SweepConfig.flags():
            raise UsageError(f"--{name} belongs to the sweep as a whole. Take it out of the grid.")
        if name in axes or len(set(map(repr, typed))) < len(typed):
            raise UsageError(f"The grid has {name}, or one of its values, twice. Remove one.")
        if len(set(map(repr, _public_values(name, typed)))) < len(typed):
            raise UsageError(f"Two values of {name} differ only in a secret, which no table may show. Remove one.")
        axes[name] = typed
    return axes


def _public_values(name: str, values: Sequence[Any]) -> list[Any]:
    return [without_secrets({name: value})[name] for value in values]


def _typed(parser: CommandParser, name: str, value: Any) -> tuple[str, Any]:
    """The setting under its own name, and as the parser reads it."""
    name = folded_name(name)
    if name in ("config", "grid", "help", "print_config"):
        raise UsageError(f"--{name} is no setting of a run. Remove it.")
    text = value if isinstance(value, str | bool | int | float | list | dict | None) else str(value)
    found = _flat(parser.parse_args(as_flags({name: text}), defaults=False).as_dict())
    return next(((key, typed) for key, typed in found.items() if typed is not None), (name, None))


def _flat(settings: Mapping[Any, Any]) -> dict[str, Any]:
    """With the Trainer's arguments as `trainer.NAME`."""
    flat = {str(name): value for name, value in settings.items()}
    if isinstance(flat.get("trainer"), Mapping):
        flat |= {f"trainer.{name}": value for name, value in flat.pop("trainer").items()}
    return flat
