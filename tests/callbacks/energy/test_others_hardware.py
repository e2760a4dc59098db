"""A run leaves alone the GPUs that it does not use, and stays below the limit that it finds."""

import json
from pathlib import Path

import nvml_stand_in
import pytest
from energy_jobs import Job, fit, on_stand_in

from litflock.callbacks import EnergyMonitor, PowerLimitOptimizer
from litflock.callbacks.energy import ranks
from litflock.callbacks.energy.ranks import find_gpus
from litflock.common.errors import UsageError
from litflock.power.config import ProfileConfig
from litflock.power.measuring import _gpu_that_trains

QUICK = {"warmup_steps": 0, "profile_steps": 5, "pl_step": 100}


def limits_seen(batches=120, ckpt_path=None, max_epochs=1, **settings):
    seen = set()
    module = Job(at_step=lambda module: seen.add(nvml_stand_in.gpus()[0].limit))
    optimizer = PowerLimitOptimizer(**{**QUICK, **settings})
    return seen, fit([optimizer], module, batches=batches, ckpt_path=ckpt_path, max_epochs=max_epochs)


def test_a_run_on_the_cpu_neither_throttles_nor_counts_another_programs_gpu(tmp_path):
    def job():
        from litflock.power import measuring

        ranks.find_gpus, measuring._gpu_that_trains = find_gpus, _gpu_that_trains
        monitor, optimizer = EnergyMonitor(cpu=False), PowerLimitOptimizer(**QUICK)
        (warning,) = fit([monitor, optimizer], batches=30).said
        assert "uses no GPU" in warning and monitor.joules is None and not optimizer.probes
        with pytest.raises(UsageError, match="has no CUDA"):
            measuring.measure(ProfileConfig(arch="lenet5", out="profile"), print)

    _, (gpu,) = on_stand_in(tmp_path, job)
    assert gpu.changes == 0 and gpu.counter > 0


def test_no_search_profile_or_checkpoint_goes_above_the_limit_that_is_set(tmp_path):
    def job():
        seen, trainer = limits_seen(exhaustive=True, profile_path="own.json")
        assert seen == {100, 200, 300}
        trainer.save_checkpoint("uncapped.ckpt")
        for name, limits in ("with", [300, 150, 125]), ("without", [300, 100]):
            rows = [{"power_limit": watts, "energy": 400 - watts, "time": 1} for watts in limits]
            Path(f"{name}.json").write_text(json.dumps({"measurements": rows}))

        nvml_stand_in.gpus()[0].limit = 150
        assert limits_seen(exhaustive=True)[0] == {100, 150}
        assert limits_seen(10, profile_path="with.json")[0] == {150}
        assert limits_seen(10, profile_path="with.json", power_limits={})[0] == {150}
        assert limits_seen(10, profile_path="without.json")[0] == {150}
        assert max(limits_seen(60, profile_path="own.json")[0]) == 150
        assert max(limits_seen(60, ckpt_path="uncapped.ckpt", max_epochs=3)[0]) == 150
        assert limits_seen(2, power_limits=[200])[0] == {200}

    _, (gpu,) = on_stand_in(tmp_path, job, {"limit": 300})
    assert gpu.limit == 150


def test_the_limit_of_a_killed_job_is_no_cap(tmp_path):
    record = {"format_version": 1, "job": "dead", "original_milliwatts": 250_000, "set_milliwatts": [125_000]}
    (tmp_path / "state/power").mkdir(parents=True)
    (tmp_path / "state/power/GPU-0abc-def.json").write_text(json.dumps(record))
    assert on_stand_in(tmp_path, lambda: limits_seen(2)[0], {"limit": 125})[0] == [{250}]


def test_cards_of_one_model_stay_below_the_lowest_cap_and_ranks_send_no_path(tmp_path):
    def job():
        optimizer = PowerLimitOptimizer(**QUICK, exhaustive=True)
        trainer = fit([optimizer], batches=120, devices=2, strategy="ddp")
        problem = "Cannot write /home/anna berg/state (full)." if trainer.global_rank else None
        return {probe.limits["Stand-in"] for probe in optimizer.probes}, ranks.first_problem(trainer, problem)

    results, _ = on_stand_in(tmp_path, job, {"limit": 300}, {"limit": 150}, ranks=2)
    assert results == [
        ({100, 150}, "Cannot write ... (full)."),
        ({100, 150}, "Cannot write /home/anna berg/state (full)."),
    ]
