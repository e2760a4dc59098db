"""A program that follows the manual of the last release keeps working, or CHANGELOG.md gives its upgrade step."""

import contextlib
import importlib.util
import json
import pkgutil
import re
from pathlib import Path

import pytest
from public_surface import breaks, command_breaks, describe, describe_command

from litflock.scripts.cli import main
from litflock.scripts.train import parse

RELEASED = json.loads((Path(__file__).parent / "0.1.0.json").read_text())
#: How the report of each deliberate break begins. CHANGELOG.md has an upgrade step for each.
DELIBERATE = (
    "litflock.scripts.training.",
    "litflock.strategies.GossipStrategy: the default of algorithm was",
    "litflock.strategies.GossipStrategy: the default of graph was",
)


def test_every_name_imports_and_takes_the_same_arguments():
    found = []
    for path, old in RELEASED["names"].items():
        try:
            found += breaks(old, describe(pkgutil.resolve_name(path)), path)
        except (ImportError, AttributeError) as error:
            found.append(f"{path} is gone: {error}")
    found = [each for each in found if not each.startswith(DELIBERATE)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags_and_their_defaults(command):
    assert command_breaks(RELEASED["commands"][command], describe_command(command)) == []


@pytest.mark.parametrize("flag, name", [("--world_size", "nodes"), ("--skew", "alpha"), ("--gamma", "averaging_rate")])
def test_a_flag_s_other_spelling_sets_the_same_value(flag, name):
    assert parse(["--strategy", "gossip", flag, "1"]).settings()[name] == 1


@pytest.mark.parametrize("command, recipe", [("train", "cifar10-resnet18"), ("sweep", "devices-by-batch")])
def test_recipes_are_listed(command, recipe, capsys):
    with contextlib.suppress(SystemExit):
        main([command, "--list_recipes"])
    assert recipe in capsys.readouterr().out


def test_every_module_that_the_docs_run_is_still_a_program():
    for module in RELEASED["runnable"]:
        spec = importlib.util.find_spec(module)
        source = Path(spec.origin).with_name("__main__.py") if spec.submodule_search_locations else Path(spec.origin)
        assert re.search(r"__main__|main\(", source.read_text()), module


def released(a, b=1, *, c=2): ...


@pytest.mark.parametrize(
    "changed, is_break",
    [
        (lambda a, b=1, d=0, *, e=0, c=2: 0, False),
        (lambda a=0, b=1, c=2: 0, False),
        (lambda renamed, b=1, *, c=2: 0, True),
        (lambda a, b=1, *, renamed=2: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, True),
        (lambda a, b=5, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, /, b=1, *, c=2: 0, True),
        (lambda a, b=1: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
    ],
)
def test_the_comparison_accepts_additions_and_nothing_else(changed, is_break):
    assert bool(breaks(describe(released), describe(changed))) == is_break
