"""A run's flags, `--config` files and recipe as one `RunConfig`. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from jsonargparse import Namespace

from litflock.common.errors import UsageError
from litflock.config.parser import CommandParser, command_parser, split_off
from litflock.config.recipes import Recipes
from litflock.config.secrets import refuse_hidden, remember_secrets, without_secrets
from litflock.runs.config import RunConfig
from litflock.runs.folder import RunFolder

DESCRIPTION = """Train a network. A flag overrides --config, which overrides --recipe.
Options follow a name after a colon, as in `--graph ring:drop_links=0.1` or `--dataset synthetic:channels=3`."""


@cache
def run_parser() -> CommandParser:
    parser = command_parser("train", DESCRIPTION)
    parser.add_flags(RunConfig.flags())
    return parser


def given_settings(argv: Sequence[str], recipes: Recipes) -> dict[str, Any]:
    """What the command line, its files and its recipe set, by name. `--print_config` prints the result and exits."""
    parser = run_parser()
    files, flags = split_off(argv, "--config")
    shown = [flag for flag in flags if flag.startswith("--print_config")]
    typed = parser.parse_args([flag for flag in flags if flag not in shown], defaults=False).as_dict()
    layers = [_layer(parser, file, "configuration") for file in files] + [typed]
    given = _merged(layers)
    describes_training = any(flag.affects == "result" for name, flag in RunConfig.flags().items() if name in given)
    if given.get("recipe"):
        layers.insert(0, _layer(parser, recipes.path(given["recipe"]), "recipe"))
    elif given.get("resume") and given.get("out") and not describes_training:
        saved = RunFolder(given["out"]).settings
        layers[:0] = [_layer(parser, saved, "saved configuration")] if saved.exists() else []
    if shown:
        parser.parse_args(shown, namespace=_parsed(without_secrets(_merged(layers))))
    return _merged(layers)


def run_config(settings: Mapping[str, Any]) -> RunConfig:
    """Settings by name, each read as its flag would be, as a checked configuration."""
    remember_secrets(settings)
    refuse_hidden(settings)
    return RunConfig.from_settings(_parsed(settings).as_dict()).checked()


def _parsed(settings: Mapping[str, Any]) -> Namespace:
    # A rule that is named brings the length of its rounds.
    own_rounds = {"local_steps": None} if settings.get("algorithm") else {}
    return run_parser().parse_object({**own_rounds, **settings})


def _layer(parser: CommandParser, path: Any, what: str) -> dict[str, Any]:
    settings = parser.settings_in(path, what)
    remember_secrets(settings)
    for name in [name for name in settings if name.startswith("trainer.")]:
        settings["trainer"] = {**(settings.get("trainer") or {}), name.removeprefix("trainer."): settings.pop(name)}
    # A name with nothing after it means the default.
    settings = {name: value for name, value in settings.items() if value is not None}
    try:
        return parser.parse_object(settings, defaults=False).as_dict()
    except UsageError as error:
        raise UsageError(f"In the {what} {path}: {error}") from None


def _merged(layers: Sequence[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        trainer = dict(layer.get("trainer") or {})
        # These Trainer arguments have flags of their own.
        own = {"max_epochs": "epochs", "check_val_every_n_epoch": "val_every"}
        own |= {name: name for name in ("devices", "accelerator", "strategy")}
        moved = {flag: trainer.pop(name) for name, flag in own.items() if name in trainer}
        if twice := [flag for flag, value in moved.items() if layer.get(flag, value) != value]:
            raise UsageError(f"--{twice[0]} and the Trainer's argument for the same thing differ. Remove one of them.")
        trainer = {**merged.get("trainer", {}), **trainer}
        if trainer.get("max_steps") in (-1, None):
            trainer.pop("max_steps", None)
        merged |= {**layer, **moved, "trainer": trainer}
    return merged
