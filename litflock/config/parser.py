"""Command lines and `--config` files, read with the flags that a `Config` has."""

import argparse
import difflib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import MISSING
from pathlib import Path
from typing import Any, NoReturn, TypeVar, get_args, get_origin

from jsonargparse import ArgumentParser, Namespace

from litflock.common.errors import UsageError
from litflock.common.formats import check_version
from litflock.config.fields import Config, Flag
from litflock.config.files import check_aliases, folded_name, read_settings

Settings = TypeVar("Settings", bound=Config)

CONFIG_VERSION = 1
_TRUTH_VALUES = ("true", "false", "yes", "no", "on", "off")
_TYPES_IN_WORDS = {"float": "a number", "int": "a whole number", "bool": "true or false", "str": "text"}


class CommandParser(ArgumentParser):
    """A parser whose complaints are short `UsageError`s, and that reads `--config` files as people save them."""

    _flags: Mapping[str, Flag] = {}

    def add_flags(self, flags: Mapping[str, Flag]) -> None:
        self._flags = {**self._flags, **flags}
        groups: dict[str | None, Any] = {None: self}
        for name, flag in flags.items():
            if flag.group not in groups:
                groups[flag.group] = self.add_argument_group(flag.group)
            spellings = [name] if flag.operand else [f"--{each}" for each in (name, *flag.aliases)]
            groups[flag.group].add_argument(*spellings, help=flag.help, **_argument(flag))

    def add_switch(self, name: str, help: str) -> None:
        self.add_flags({name: Flag(help=help, type=bool, default=False)})

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UsageError(f"{self._plain(' '.join(message.split()))} (see `{self.prog} --help`)") from None

    def parse_args(self, args: Sequence[str] | None = None, *more: Any, **kwargs: Any) -> Namespace:  # type: ignore[override]
        words = list(sys.argv[1:] if args is None else args)
        switches = [f"--{name}" for name, flag in self._flags.items() if flag.type is bool]
        has_operands = any(not action.option_strings for action in self._actions)
        for index, (word, following) in enumerate(zip(words, [*words[1:], "true"], strict=False)):
            check_aliases(word.partition("=")[2] if word.startswith("--") else word, "A flag's value")
            if has_operands and word in switches and following.lower() not in _TRUTH_VALUES:
                words[index] = f"{word}=true"  # so that it does not take the operand for its value
        if any(word.partition("=")[0] == "--config" for word in words):
            files, rest = split_off(words, "--config")
            words = [*(f"--config={file}" for file in files), *rest]  # so that a flag wins wherever it stands
        return super().parse_args(words, *more, **kwargs)

    def parse_path(self, path: Any, **kwargs: Any) -> Namespace:
        settings = self.settings_in(path, "configuration")
        try:
            return self.parse_object(settings, defaults=kwargs.get("defaults", True), _skip_validation=True)
        except UsageError as error:
            raise UsageError(f"In {Path(path)}: {error}") from None

    def settings_in(self, path: str | os.PathLike[str], what: str) -> dict[str, Any]:
        """The file's flags, each under its own name: aliases, capitals and hyphens are resolved."""
        written = read_settings(os.fspath(path), what, self.text_names())
        names = {"format_version": "format_version", "description": "description", **self._flag_names()}
        settings: dict[str, Any] = {}
        for key, value in written.items():
            folded = folded_name(key)
            name = names.get(key) or names.get(folded, key)
            if name in settings:
                raise UsageError(f"The {what} {path} sets {name} twice. Remove one of them.")
            if not any(known.split(".")[0] == name.split(".")[0] for known in names) and not self._subcommands_action:
                raise UsageError(f"The {what} {path} has the unknown setting {key!r}.{self._guess(folded, '')}")
            settings[name] = value
        for head, _, inner in (name.partition(".") for name in settings if "." in name):
            if not isinstance(whole := settings.get(head) or {}, dict) or inner in whole:
                raise UsageError(f"The {what} {path} sets both {head} and {head}.{inner}. Put all under `{head}:`.")
        version = settings.get("format_version") or CONFIG_VERSION
        check_version({"format_version": version}, f"{what} {path}", version=CONFIG_VERSION)
        return {name: value for name, value in settings.items() if name not in ("format_version", "description")}

    def text_names(self) -> set[str]:
        """Every spelling of the flags whose value is text."""
        return {spelling for name, flag in self._flags.items() if flag.is_text for spelling in (name, *flag.aliases)}

    def _flag_names(self) -> dict[str, str]:
        """Every spelling of every flag, with the name that its value is kept under."""
        return {
            spelling.lstrip("-"): action.dest
            for action in self._actions
            for spelling in action.option_strings or [action.dest]
            if not spelling.endswith("+")
        }

    def _guess(self, name: str, prefix: str) -> str:
        close = difflib.get_close_matches(name, self._flag_names(), n=1)
        return f" Did you mean {prefix}{close[0]}?" if close else ""

    def _plain(self, message: str) -> str:
        """jsonargparse's complaint in the user's terms."""
        if unknown := re.match(r"unrecognized arguments: (--[^\s=]+)", message):
            return f"Unknown flag {unknown[1]}.{self._guess(unknown[1][2:], '--')}"
        if choice := re.match(r'Parser key "(\w+)": (.*) not among choices \[(.*)\]', message):
            return f"--{choice[1]} is one of {choice[3]}, not {choice[2]}."
        wrong = re.match(r'Parser key "([\w.]+)":.*Expected a <class \'(\w+)\'>.*(?:Given|Got) value: (.*)', message)
        if wrong and (kinds := [words for kind, words in _TYPES_IN_WORDS.items() if f"a <class '{kind}'>" in message]):
            return f"--{wrong[1]} must be {' or '.join(kinds)}, not {wrong[3]!r}."
        return message


def command_parser(command: str, description: str) -> CommandParser:
    """A parser for `litflock COMMAND`, with `--config FILE` and `--print_config`."""
    parser = CommandParser(prog=f"litflock {command}", description=description, allow_abbrev=False)
    parser.add_argument("--config", action="config", help="A YAML file of flags.")
    return parser


def read_config(kind: type[Settings], command: str, argv: Sequence[str]) -> Settings:
    """The settings on the command line of `litflock COMMAND`. The class's docstring is the command's description."""
    parser = command_parser(command, kind.__doc__ or "")
    parser.add_flags(kind.flags())
    config = kind.from_settings(parser.parse_args(argv).as_dict())
    for message in config.unused():
        print(f"litflock: {message}", file=sys.stderr)
    return config


def split_off(argv: Sequence[str], name: str, nargs: str | int = 1) -> tuple[list[str], list[str]]:
    """The values of each use of one flag, and the other words."""
    splitter = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    splitter.add_argument(name, dest="values", nargs=nargs, action="extend", default=[])
    try:
        found, rest = splitter.parse_known_args(argv)
    except argparse.ArgumentError:
        raise UsageError(f"{name} needs a value after it.") from None
    return found.values, rest


def _argument(flag: Flag) -> dict[str, Any]:
    kinds = (flag.type, *get_args(flag.type))
    argument: dict[str, Any] = {"choices": list(flag.choices)} if flag.choices else {"type": flag.type}
    if flag.nargs:
        argument = {"type": next(get_args(kind)[0] for kind in kinds if get_origin(kind) is list), "nargs": flag.nargs}
    elif bool in kinds and not isinstance(flag.default, str):
        # A switch is on when it stands alone. It also takes true or false, so that it can override a file.
        argument |= {"nargs": "?", "const": True}
    if not flag.operand:
        argument |= {"required": True} if flag.default is MISSING else {"default": flag.default}
    return argument
