import json
import os
import pickle
from pathlib import Path

import nvml_stand_in
import pytest
from energy_jobs import STEP_SECONDS, Job, fit, on_stand_in, slowdown
from lightning.pytorch.callbacks import ModelCheckpoint

from litflock.callbacks import EnergyMonitor, PowerLimitOptimizer
from litflock.common.errors import UsageError

QUICK = {"warmup_steps": 2, "profile_steps": 10}
BEST = {"Stand-in": 200}


def assert_true_to_the_curve(optimizer, gpus=1, batches_per_step=1, tolerance=0.035):
    assert optimizer.probes
    for probe in optimizer.probes:
        watts = probe.limits["Stand-in"]
        assert probe.time == pytest.approx(batches_per_step * STEP_SECONDS * slowdown(watts))
        assert probe.energy / probe.time == pytest.approx(gpus * min(watts, 280), rel=tolerance)


def test_finds_the_best_limit_in_few_probes_and_restores_the_old_one(tmp_path):
    def job():
        optimizer = PowerLimitOptimizer()
        trainer = fit([optimizer])
        assert optimizer.chosen == BEST and len(optimizer.probes) <= 4 and not trainer.said
        assert_true_to_the_curve(optimizer)
        assert optimizer.summary.startswith("Power limit: 200 W on Stand-in") and "+6.9% time" in optimizer.summary
        limits = trainer.logger.series("power/limit_watts")
        assert (limits[0], limits[-1]) == (260, 200)
        assert pickle.loads(pickle.dumps(optimizer)).chosen == BEST

    _, (gpu,) = on_stand_in(tmp_path, job)
    assert (gpu.limit, gpu.persistence) == (260, 0)
    assert not list(tmp_path.glob("state/power/*.json"))


@pytest.mark.slow
def test_objectives_candidates_and_selectors(tmp_path):
    def job():
        from zeus.optimizer.power_limit import MaxSlowdownConstraint, OptimumSelector, ZeusCost

        class SecondLowest(OptimumSelector):
            def select(self, measurements):
                return sorted(each.power_limit for each in measurements)[1]

        for settings, best, probes in [
            ({"objective": "energy"}, 175, None),
            ({"objective": "time"}, 300, 1),
            ({"max_slowdown": 1.03}, 250, None),
            ({"optimum_selector": ZeusCost(eta_knob=0.9)}, 175, None),
            ({"optimum_selector": MaxSlowdownConstraint(2.5)}, 175, None),  # Zeus takes 125 W, which costs more
            ({"optimum_selector": SecondLowest(), "pl_step": 100}, 200, 3),
            ({"power_limits": [250, 150, 225], "exhaustive": True, "warmup_steps": 0}, 225, 3),
            ({"power_limits": [150]}, 150, 0),
        ]:
            optimizer = PowerLimitOptimizer(**{**QUICK, **settings})
            fit([optimizer], batches=300)
            assert optimizer.chosen == {"Stand-in": best}, settings
            assert probes in (None, len(optimizer.probes)), settings

    on_stand_in(tmp_path, job, {"limit": 300})


def test_short_epochs_validation_and_accumulation_leave_probes_true(tmp_path):
    def job():
        for options, batches_per_step in [
            ({"batches": 14, "max_epochs": 25, "validate": True}, 1),
            ({"batches": 250, "val_check_interval": 17, "validate": True}, 1),
            ({"batches": 2, "max_epochs": 300}, 1),
            ({"batches": 240, "accumulate_grad_batches": 4}, 4),
        ]:
            optimizer = PowerLimitOptimizer(**QUICK)
            fit([optimizer], **options)
            assert optimizer.chosen == BEST, options
            assert_true_to_the_curve(optimizer, batches_per_step=batches_per_step, tolerance=0.08)

    on_stand_in(tmp_path, job)


def test_a_probe_waits_for_a_slow_counter(tmp_path):
    def job():
        optimizer = PowerLimitOptimizer(warmup_steps=0, profile_steps=1, power_limits=[300, 200])
        fit([optimizer])
        assert optimizer.chosen == BEST
        assert_true_to_the_curve(optimizer, tolerance=0.02)

    on_stand_in(tmp_path, job, {"period": 0.4})


def test_resumes_in_mid_search(tmp_path):
    def job():
        first, second, whole = (PowerLimitOptimizer(**QUICK) for _ in range(3))
        saver = ModelCheckpoint(".", "middle", every_n_train_steps=70)
        fit([first, saver], max_steps=70, enable_checkpointing=True)
        assert first.probes and not first.chosen
        trainer = fit([second], ckpt_path="middle.ckpt")
        fit([whole])
        assert second.probes[: len(first.probes)] == first.probes
        assert [probe.limits for probe in second.probes] == [probe.limits for probe in whole.probes]
        assert second.chosen == BEST and 260 not in trainer.logger.series("power/limit_watts")

    on_stand_in(tmp_path, job)


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 2])
def test_two_ranks_with_a_gpu_each_or_one_between_them(tmp_path, gpus):
    def job():
        optimizer, monitor = PowerLimitOptimizer(**QUICK, profile_path="profile.json"), EnergyMonitor()
        trainer = fit([optimizer, monitor], batches=170, devices=2, strategy="ddp")
        assert optimizer.chosen == BEST and not trainer.said
        assert_true_to_the_curve(optimizer, gpus=gpus)
        return monitor.joules

    joules, devices = on_stand_in(tmp_path, job, {}, *[{"limit": 240}] * (gpus - 1), ranks=2)
    assert joules == [pytest.approx(sum(gpu.counter for gpu in devices), abs=0.01)] * 2
    assert [gpu.limit for gpu in devices] == [260, 240][:gpus]
    assert json.loads((tmp_path / "profile.json").read_text())["gpus"] == {"Stand-in": gpus}


def test_unlike_gpus_named_by_uuid_get_a_limit_each(tmp_path):
    def job():
        optimizer = PowerLimitOptimizer(**QUICK, pl_step=50, profile_path="profile.json")
        fit([optimizer], Job(speeds=[1, 2]), batches=400, devices=2, strategy="ddp")
        again = PowerLimitOptimizer(**QUICK, pl_step=50, profile_path="profile.json")
        fit([again], Job(speeds=[1, 2]), batches=1, devices=2, strategy="ddp")
        return optimizer.chosen, again.chosen, os.environ["CUDA_VISIBLE_DEVICES"]

    visible = "GPU-0abc-def,GPU-1a"
    weak, strong = {"name": b"Weak"}, {"name": b"Strong", "highest": 250, "limit": 250}
    results, gpus = on_stand_in(tmp_path, job, weak, strong, ranks=2, env={"CUDA_VISIBLE_DEVICES": visible})
    # The strong GPU waits anyway, so it can go as low as keeps up with the weak one.
    best = {"Weak": 200, "Strong": 150}
    assert results == [(best, best, visible)] * 2
    assert [gpu.limit for gpu in gpus] == [260, 250]


def test_a_uuid_selects_its_gpu_and_no_other(tmp_path):
    def job():
        fit([PowerLimitOptimizer(power_limits=[150])], batches=1)

    _, gpus = on_stand_in(tmp_path, job, {}, {}, env={"CUDA_VISIBLE_DEVICES": "GPU-1abc-def"})
    assert gpus[0].changes == 0 and gpus[1].changes > 0


def test_a_profile_spares_the_next_run_its_probes_unless_it_is_foreign(tmp_path):
    def job():
        from zeus.optimizer.power_limit import _PowerLimitMeasurementList

        path = Path("new/profile.json")
        fit([PowerLimitOptimizer(**QUICK, profile_path=path)], batches=170)
        saved = path.read_text()
        assert _PowerLimitMeasurementList.parse_raw(saved).measurements[0].power_limit == 260
        trainer = fit([PowerLimitOptimizer(profile_path=path)], batches=2)
        assert set(trainer.logger.series("power/limit_watts")) == {200} and not trainer.said

        for word, options in [
            ("network", {"module": Job(width=3)}),
            ("batch_size is 4 there and 8 here", {"batch_size": 8}),
            ("precision", {"precision": "64-true"}),
        ]:
            trainer = fit([PowerLimitOptimizer(**QUICK, profile_path=path)], batches=40, **options)
            (warning,) = trainer.said
            assert word in warning and trainer.logger.series("power/limit_watts")[0] == 260
        nvml_stand_in.gpus()[0].name = b"Another"
        with pytest.raises(UsageError, match="gpus is"):
            fit([PowerLimitOptimizer(profile_path=path, strict=True)])
        assert path.read_text() == saved

    _, (gpu,) = on_stand_in(tmp_path, job)
    assert gpu.limit == 260


def test_loads_the_file_of_zeus_and_leaves_it_alone(tmp_path):
    def job():
        path = Path("zeus.json")
        rows = [{"power_limit": 300, "energy": 900, "time": 3}, {"power_limit": 210, "energy": 700, "time": 3.2}]
        path.write_text(json.dumps({"measurements": rows}))
        optimizer = PowerLimitOptimizer(profile_path=path)
        fit([optimizer], batches=1)
        assert optimizer.chosen == {"Stand-in": 210} and json.loads(path.read_text()) == {"measurements": rows}
        path.write_text(json.dumps({"measurements": [{**rows[0], "power_limit": 700}]}))
        (warning,) = fit([PowerLimitOptimizer(profile_path=path)], batches=1).said
        assert "700 W" in warning

    on_stand_in(tmp_path, job, {"limit": 300})


@pytest.mark.parametrize(
    "text",
    ['{"measurements": [{"power_l', "[]", '{"measurements": []}', '{"format_version": 99}',
     '{"measurements": [{"power_limit": 300, "energy": NaN, "time": 1}]}'],
)  # fmt: skip
def test_a_corrupt_profile_is_refused_before_training(text):
    Path("broken.json").write_text(text)
    with pytest.raises(UsageError, match=r"power profile broken\.json"):
        fit([PowerLimitOptimizer(profile_path="broken.json")])


def test_a_limit_outside_the_range_is_refused(tmp_path):
    def job():
        with pytest.raises(UsageError, match=r"350 W is outside .* 100 to 300 W"):
            fit([PowerLimitOptimizer(power_limits=[200, 350])])
        with pytest.raises(UsageError, match="numbered 0 to 0"):
            fit([PowerLimitOptimizer(gpu_indices=[1])])

    _, (gpu,) = on_stand_in(tmp_path, job)
    assert gpu.changes == 0


def test_without_permission_it_measures_only(tmp_path):
    def job():
        optimizer, monitor = PowerLimitOptimizer(), EnergyMonitor()
        trainer = fit([optimizer, monitor], batches=20, devices=2, strategy="ddp")
        assert trainer.global_step == 20 and monitor.joules > 0 and not optimizer.chosen
        assert not trainer.logger.series("power/limit_watts")
        with pytest.raises(UsageError, match="ZEUSD_SOCK_PATH"):
            fit([PowerLimitOptimizer(strict=True)], devices=2, strategy="ddp")
        return trainer.said

    # The limit is the highest already, where Zeus's first change would succeed by doing nothing.
    ((warning,), others), gpus = on_stand_in(tmp_path, job, {}, {"permitted": 0, "limit": 300}, ranks=2)
    assert "zeusd" in warning and "GPU 1" in warning and not others
    assert [gpu.limit for gpu in gpus] == [260, 300] and not list(tmp_path.glob("state/power/*.json"))


@pytest.mark.parametrize(("field", "value", "word"), [("lost", 1, "read the energy"), ("period", 1e9, "does not move")])
def test_a_counter_that_fails_in_mid_search_does_not_stop_training(tmp_path, field, value, word):
    def job():
        def fail(module):
            if module.global_step == 5:
                setattr(nvml_stand_in.gpus()[0], field, value)

        trainer = fit([PowerLimitOptimizer(**QUICK)], Job(at_step=fail, speeds=[0.1]), batches=320)
        (warning,) = trainer.said
        assert word in warning and trainer.global_step == 320

    _, (gpu,) = on_stand_in(tmp_path, job)
    assert gpu.limit == 260


@pytest.mark.parametrize(
    "settings",
    [{"max_slowdown": 0.1}, {"max_slowdown": float("nan")}, {"objective": "cheap"}, {"eta_knob": 2}, {"pl_step": 0},
     {"warmup_steps": -1}, {"profile_steps": 0}, {"power_limits": []}, {"power_limits": "200"},
     {"objective": "time", "eta_knob": 0.5}, {"optimum_selector": "energy"}],
)  # fmt: skip
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(UsageError, match=list(settings)[-1]):
        PowerLimitOptimizer(**settings)


def test_the_default_slowdown_comes_from_the_environment(monkeypatch):
    monkeypatch.delenv("ZEUS_MAX_SLOWDOWN", raising=False)
    assert PowerLimitOptimizer().objective.max_slowdown == 1.1
    monkeypatch.setenv("ZEUS_MAX_SLOWDOWN", "1.25")
    assert PowerLimitOptimizer().objective.max_slowdown == 1.25
    assert PowerLimitOptimizer(max_slowdown=1.05).objective.max_slowdown == 1.05
    monkeypatch.setenv("ZEUS_MAX_SLOWDOWN", "ten")
    with pytest.raises(UsageError, match="ZEUS_MAX_SLOWDOWN"):
        PowerLimitOptimizer()
