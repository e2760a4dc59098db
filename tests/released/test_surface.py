"""A program written against release 0.1.0 keeps working. Never make `0.1.0.json` again: a release adds a file."""

import contextlib
import importlib.util
import json
import pkgutil
from pathlib import Path

import pytest
import torch
from public_surface import breaks, command_breaks, describe, describe_command

from litflock.common.batches import NodeBatches, count_samples
from litflock.scripts.cli import main
from litflock.scripts.training.flags import parse

RELEASED = json.loads((Path(__file__).parent / "0.1.0.json").read_text())


def test_every_name_imports_and_takes_the_same_arguments():
    found = []
    for path, old in RELEASED["names"].items():
        try:
            found += breaks(old, describe(pkgutil.resolve_name(path)), path)
        except (ImportError, AttributeError) as error:
            found.append(f"{path} is gone: {error}")
    assert not found, "\n".join(found)


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags_and_their_defaults(command):
    assert command_breaks(RELEASED["commands"][command], describe_command(command)) == []


def test_a_callback_can_still_count_the_samples_of_all_nodes():
    assert count_samples(NodeBatches([[torch.ones(3, 2)], [torch.ones(4, 2)]]), unknown=0) == 7
    assert count_samples({"x": torch.ones(5)}, unknown=0) == 5
    assert count_samples(object(), unknown=9) == 9


def test_parse_returns_the_same_settings_in_a_mutable_namespace():
    config = parse([])
    assert {name: getattr(config, name) for name in RELEASED["train_settings"]} == RELEASED["train_settings"]
    config.epochs = 3
    assert config["epochs"] == config.as_dict()["epochs"] == 3


@pytest.mark.parametrize("flag, name", [("--world_size", "nodes"), ("--skew", "alpha"), ("--gamma", "averaging_rate")])
def test_a_flag_s_other_spelling_sets_the_same_value(flag, name):
    assert parse(["--strategy", "gossip", flag, "1"])[name] == 1


@pytest.mark.parametrize("command, recipe", [("train", "cifar10-resnet18"), ("sweep", "devices-by-batch")])
def test_recipes_are_listed(command, recipe, capsys):
    with contextlib.suppress(SystemExit):
        main([command, "--list_recipes"])
    assert recipe in capsys.readouterr().out


def test_every_module_that_the_docs_run_is_still_a_program():
    for module in RELEASED["runnable"]:
        source = Path(importlib.util.find_spec(module).origin).read_text()
        assert "__main__" in source or "main()" in source, module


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
