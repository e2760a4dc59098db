import dataclasses

import pytest

from litflock.common.errors import UsageError
from litflock.planning.config import PlanConfig
from litflock.power.config import ProfileConfig
from litflock.power.replay import ReplayConfig
from litflock.runs import RunConfig
from litflock.runs.flags import run_config
from litflock.runs.parts import GossipConfig
from litflock.scripts.recipes import TRAINING
from litflock.scripts.train import parse
from litflock.serving.colocate import ColocateConfig
from litflock.serving.latency import LatencyConfig


def test_settings_are_frozen_checked_and_changed_by_name():
    config = RunConfig(gossip=GossipConfig(algorithm="relay"))
    changed = config.replace(nodes=4, lr=0.5)
    assert (changed.split.nodes, changed.optimization.lr, changed.gossip.algorithm) == (4, 0.5, "relay")
    assert config.split.nodes is None and RunConfig.from_settings(changed.settings()) == changed
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.job.epochs = 3
    for changes, message in [({"epoch": 3}, "no flag 'epoch'"), ({"nodes": 0}, "--nodes"), ({"logger": "x"}, "csv")]:
        with pytest.raises(UsageError, match=message):
            config.replace(**changes)


@pytest.mark.parametrize("kind", [RunConfig, LatencyConfig, ColocateConfig, PlanConfig, ProfileConfig, ReplayConfig])
def test_a_flag_depends_only_on_flags_that_exist(kind):
    conditions = [each for flag in kind.flags().values() for each in f"{flag.needs}|{flag.unless}".split("|") if each]
    assert conditions and {each.partition("=")[0] for each in conditions} <= kind.flags().keys()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"local_steps": 4, "mix_buffers": True}, "--local_steps, --mix_buffers without --strategy gossip"),
        ({"strategy": "burst", "widths": [1], "amplification": 3}, "--amplification with --widths"),
        ({"measure_idle": True, "background_lr": 1, "harvest_warmup": 1}, "--background_lr without --background"),
        ({"latency_warmup_steps": 1, "trace_start": 1}, "--latency_warmup_steps without --latency"),
        ({"batch_size": 8, "dataset": "synthetic:batch_size=4"}, "--batch_size 8"),
        ({"scaling": 0.1, "algorithm": "gut:scaling=0.2"}, "scaling=0.2 in --algorithm"),
        ({"checkpoint_every": 2, "trainer": {"enable_checkpointing": False}}, "--checkpoint_every with"),
    ],
)
def test_a_setting_without_effect_is_named(settings, named):
    (message,) = run_config(settings).unused()
    assert f"ignores {named}" in message


@pytest.mark.parametrize("recipe", TRAINING)
def test_a_recipe_has_no_setting_without_effect(recipe):
    assert parse(["--recipe", recipe]).unused() == []
