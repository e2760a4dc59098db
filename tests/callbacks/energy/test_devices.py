"""Cards and daemons that are as awkward as real ones."""

import os
import sys
import threading
import time
from types import SimpleNamespace

import nvml_stand_in
import pytest
import torch
from energy_jobs import Job, fit, on_stand_in
from zeusd_stand_in import zeusd

from litflock.callbacks import EnergyMonitor, PowerLimitOptimizer
from litflock.callbacks.energy import counters, devices, window

#: Four cards of one model that only the daemon may change. They have run for different lengths of time.
HOST = [{"permitted": 0, "joules": joules, "counter": joules} for joules in (9e5, 4e5, 7e5, 1e5)]


def limits_in_training(callback, card, **options):
    seen = []
    module = Job(drives=[card], at_step=lambda module: seen.append([gpu.limit for gpu in nvml_stand_in.gpus()]))
    return fit([callback], module, batches=2, **options).said, seen[-1]


@pytest.mark.slow
def test_in_a_container_the_daemon_changes_the_jobs_card_and_no_other(tmp_path):
    def job():
        with zeusd():
            return limits_in_training(PowerLimitOptimizer(power_limits=[150]), card=2)

    (found,), gpus = on_stand_in(
        tmp_path, job, *HOST, env={"NVML_STAND_IN_CARDS": "2", "CUDA_VISIBLE_DEVICES": "GPU-2"}
    )
    assert found == ([], [260, 260, 150, 260])
    assert [bool(gpu.changes) for gpu in gpus] == [False, False, True, False] and gpus[2].limit == 260


def test_cards_that_the_daemon_cannot_tell_apart_are_left_alone(tmp_path):
    def job():
        with zeusd():
            return limits_in_training(PowerLimitOptimizer(power_limits=[150]), card=1)

    without_counter = {"permitted": 0, "architecture": 4}
    (((warning,), _),), gpus = on_stand_in(
        tmp_path, job, *[without_counter] * 2, env={"NVML_STAND_IN_CARDS": "1", "CUDA_VISIBLE_DEVICES": "GPU-1"}
    )
    assert "Cannot tell which" in warning and not any(gpu.changes for gpu in gpus)
    assert not list(tmp_path.glob("state/power/*.json"))


def test_a_limit_that_does_not_arrive_is_taken_back(tmp_path):
    def job():
        with zeusd(writes_beside=1):
            return limits_in_training(PowerLimitOptimizer(power_limits=[150]), card=0)

    (((warning,), limits),), _ = on_stand_in(tmp_path, job, *HOST)
    assert "is at 260 W after its limit was set to 150 W" in warning and limits == [260] * 4


def test_another_jobs_closed_card_and_an_absent_daemon_do_not_stop_the_measuring(tmp_path):
    def job():
        found = limits_in_training(PowerLimitOptimizer(power_limits=[150]), card=1)
        os.environ["ZEUSD_SOCK_PATH"] = str(tmp_path / "absent.sock")
        monitor = EnergyMonitor(cpu=False)
        fit([monitor], Job(drives=[1]), batches=20)
        return found, monitor.joules

    ((found, joules),), gpus = on_stand_in(tmp_path, job, {"closed": 1}, {}, env={"CUDA_VISIBLE_DEVICES": "GPU-1"})
    assert found == ([], [260, 150]) and joules == pytest.approx(gpus[1].counter, abs=0.01) and joules > 0


def test_a_lowest_limit_of_zero_is_never_tried(tmp_path):
    def job():
        optimizer = PowerLimitOptimizer(warmup_steps=0, profile_steps=5, pl_step=100, exhaustive=True)
        fit([optimizer], batches=200)
        return [probe.limits["Stand-in"] for probe in optimizer.probes], optimizer.chosen

    ((tried, chosen),), _ = on_stand_in(tmp_path, job, {"lowest": 0, "limit": 300})
    assert tried == [300, 200, 100, 75] and chosen


@pytest.mark.parametrize("instant_power", [1, 0])
def test_a_card_without_a_counter_is_measured_by_its_power(tmp_path, instant_power):
    def job():
        counters.time = SimpleNamespace(monotonic=iter(range(10**6)).__next__)  # one second per sample
        (gpu,) = devices.visible_gpus()
        while not (joules := gpu.joules()):
            time.sleep(0.01)
        gpu.close()
        return joules

    (joules,), _ = on_stand_in(tmp_path, job, {"architecture": 4, "counts": 0, "instant_power": instant_power})
    assert joules % 260 == 0


def test_a_slow_counter_is_never_read_inside_a_timed_step(tmp_path):
    def job():
        window.perf_counter = time.perf_counter
        (gpu,), readers = devices.visible_gpus(), []

        def read():
            readers.append(threading.current_thread())
            return gpu.joules()

        probe = window.Window([read], lambda: None, warmup_steps=0, profile_steps=5)
        readers.clear()
        probe.resume()
        while not probe.record(1) or probe.watts is None:
            time.sleep(0.005)
        probe.close()
        assert readers and threading.main_thread() not in readers
        readers[0].join(60)
        return probe.watts, readers[0].is_alive()

    ((watts, still_reads),), _ = on_stand_in(tmp_path, job, {"real_time": 1, "read_seconds": 0.01})
    assert watts == pytest.approx(260, rel=0.5) and not still_reads


@pytest.mark.parametrize("jump", [-500, 1e7])
def test_an_impossible_reading_gives_neither_a_figure_nor_a_probe(tmp_path, jump):
    def job():
        def upset(module):
            if module.global_step == 4:
                nvml_stand_in.gpus()[0].joules += jump

        optimizer, monitor = PowerLimitOptimizer(warmup_steps=0, profile_steps=5), EnergyMonitor()
        trainer = fit([optimizer, monitor], Job(at_step=upset), batches=15, max_epochs=2)
        assert len(trainer.said) == 2 and all("impossible" in warning for warning in trainer.said)
        assert not optimizer.probes and monitor.joules is None and not trainer.logger.series("energy/joules")
        trainer.save_checkpoint("last.ckpt")
        resumed = EnergyMonitor()
        trainer = fit([resumed], batches=15, max_epochs=3, ckpt_path="last.ckpt")
        assert resumed.joules is None and trainer.logger.series("energy/epoch_joules") and not trainer.said

    on_stand_in(tmp_path, job, {"joules": 1000, "counter": 1000})


def test_an_amd_card_is_matched_by_its_pci_address(monkeypatch):
    # With ROCR_VISIBLE_DEVICES=1, Zeus lists both cards, and torch calls the second one cuda:0.
    cards = [
        SimpleNamespace(gpu_index=i, handle=f"0000:{bus}:00.0", get_name=str) for i, bus in enumerate(["03", "c1"])
    ]
    monkeypatch.setitem(sys.modules, "amdsmi", SimpleNamespace(amdsmi_get_gpu_device_bdf=str))
    seen_by_torch = SimpleNamespace(pci_domain_id=0, pci_bus_id=0xC1, pci_device_id=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: seen_by_torch)
    gpus = [devices._AmdGpu(card, index) for index, card in enumerate(cards)]
    assert devices.gpus_of_rank(gpus, torch.device("cuda", 0), None) == [gpus[1]]
