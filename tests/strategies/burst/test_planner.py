import itertools
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from litflock.common.errors import UsageError
from litflock.strategies.burst import Link, Plan, Profile, make_plan
from litflock.strategies.burst.plan import equal_runs
from litflock.strategies.burst.planner import CostModel
from litflock.strategies.burst.profile import StageProfile

BATCHES = (1, 2, 4, 8, 16)


def stage(seconds, gradient_bytes=0, input_bytes=0, batch_norms=0, update_seconds=0.0):
    return StageProfile(
        name="layer",
        parameters=gradient_bytes // 4,
        gradient_bytes=gradient_bytes,
        input_bytes=input_bytes,
        batch_norms=batch_norms,
        seconds=tuple(seconds),
        update_seconds=update_seconds,
    )


def profile_of(*stages):
    link = Link(bandwidth=1000.0, latency=0.01)
    return Profile(network="net", hardware="none", batches=BATCHES, stages=stages, link=link)


stages = st.builds(
    stage,
    st.lists(st.floats(0.01, 10), min_size=5, max_size=5).map(lambda steps: itertools.accumulate(steps)),
    st.integers(0, 4000),
    st.integers(0, 300),
    st.integers(0, 2),
    st.floats(0, 1),
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(stages, min_size=1, max_size=4), st.integers(1, 9), st.integers(1, 40), st.floats(1, 6))
def test_the_plan_is_the_best_of_all_that_respect_the_limit(chain, devices, batch, limit):
    profile = profile_of(*chain)
    costs = CostModel(profile, profile.link, devices, batch)

    def allowed(index, width):
        used = width * (costs.compute(index, width) + costs.sync(index, width))
        return width <= min(devices, batch) and used <= limit * costs.compute(index, 1)

    choices = [[width for width in (1, 2, 4, 8) if allowed(index, width)] for index in range(len(chain))]
    best = min(costs.predict(widths).step_seconds for widths in itertools.product(*choices))
    plan = make_plan(profile, devices=devices, global_batch=batch, amplification=limit)
    assert plan.predicted.step_seconds == pytest.approx(best, rel=1e-12)
    assert all(allowed(index, width) for index, width in enumerate(plan.stage_devices))


def test_a_case_worked_out_by_hand():
    scales = stage(BATCHES, gradient_bytes=100, input_bytes=500)
    heavy = stage([1] * 5, gradient_bytes=8000, input_bytes=10)
    plan = make_plan(profile_of(scales, heavy), devices=4, global_batch=16)
    assert plan.stage_devices == [4, 1]
    messages, first, transfer = 5 * 2 * 0.01, 4 + 1.5 * 100 / 1000, 2 * (0.01 + 12 * 10 / 1000)
    assert plan.predicted.step_seconds == pytest.approx(messages + first + transfer + 1)
    assert plan.predicted.device_seconds == pytest.approx(4 * (messages + first + transfer) + 1)
    assert plan.data_parallel.step_seconds == pytest.approx(messages + first + 1 + 1.5 * 8000 / 1000)


def test_the_limit_trades_speed_for_device_time():
    profile = profile_of(stage([5, 6, 7, 8, 10]))
    limits = (1, 2, 3, math.inf)
    widths = [make_plan(profile, devices=8, global_batch=16, amplification=limit).stage_devices for limit in limits]
    assert widths == [[1], [2], [4], [8]]


def test_times_between_and_beyond_the_measured_batches():
    profile = profile_of(stage([2, 2, 3, 5, 7], update_seconds=0.5))
    assert [profile.compute_seconds(profile.stages[0], batch) for batch in (1, 6, 16, 64)] == pytest.approx(
        [2.5, 4.5, 7.5, 7.5 + 48 * 5 / 14]
    )


def test_equal_runs():
    assert equal_runs([4, 2, 1], 7) == [4, 4, 4, 2, 2, 1, 1]


@pytest.mark.parametrize(
    "wrong", [{"devices": 0}, {"global_batch": -1}, {"amplification": 0.5}, {"amplification": math.nan}]
)
def test_impossible_requests(wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        make_plan(profile_of(stage(BATCHES)), **{"devices": 2, "global_batch": 4, **wrong})


@pytest.fixture
def saved(tmp_path):
    profile = profile_of(stage(BATCHES, 40, 8))
    plan = make_plan(profile, devices=2, global_batch=4)
    profile.save(tmp_path / "profile.json")
    plan.save(tmp_path / "plan.json")
    return profile, plan


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_read_back_however_an_editor_saved_them(saved, tmp_path, encoding):
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert (Profile.load(tmp_path / "profile.json"), Plan.load(tmp_path / "plan.json")) == saved


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda plan: plan.update(format_version=2), "Upgrade litflock"),
        (lambda plan: plan.update(kind="profile"), "is not a plan"),
        (lambda plan: plan.pop("devices"), "lacks 'devices'"),
        (lambda plan: plan.update(stages=[]), "at least one stage"),
        (lambda plan: plan.update(stages=3), "damaged"),
        (lambda plan: plan["stages"][0].update(devices=4), "has 4 devices, not 1 to 2"),
        (lambda plan: plan["stages"][0].update(devices=1.5), "whole number"),
    ],
)
def test_damaged_plans(saved, tmp_path, damage, message):
    content = json.loads((tmp_path / "plan.json").read_text())
    damage(content)
    (tmp_path / "plan.json").write_text(json.dumps(content))
    with pytest.raises(UsageError, match=message):
        Plan.load(tmp_path / "plan.json")
