import os
import pickle
import sys
from pathlib import Path
from unittest import mock

import lightning as L
import nvml_stand_in
import pytest
import torch
from energy_jobs import (
    STEP_SECONDS,
    VALIDATION_SECONDS,
    VALIDATION_WATTS,
    Clock,
    Job,
    fit,
    loader,
    make_trainer,
    on_stand_in,
)
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from ranks import run_ranks
from torch.utils.data import DataLoader
from zeusd_stand_in import CPU_WATTS, DRAM_WATTS, zeusd

from litflock.callbacks import EnergyMonitor, PowerLimitOptimizer
from litflock.strategies import GossipStrategy

STEP = 1.01 * STEP_SECONDS  # at the stand-in's 260 W


def test_figures_by_phase_match_the_counter_and_zeus(tmp_path):
    def job():
        from zeus.monitor import ZeusMonitor

        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="0"):  # Zeus takes no UUIDs
            zeus, monitor = ZeusMonitor(), EnergyMonitor()
        zeus.begin_window("run", sync_execution=False)
        trainer = fit([monitor], batches=20, max_epochs=3, validate=True)
        totals, series = monitor.totals, trainer.logger.series
        assert totals["joules"] == pytest.approx(zeus.end_window("run", sync_execution=False).total_energy)
        assert totals["joules"] == pytest.approx(nvml_stand_in.gpus()[0].counter, abs=0.01) == totals["gpu_joules"]
        assert totals["train_seconds"] == pytest.approx(60 * STEP)
        assert totals["val_seconds"] == pytest.approx(3 * VALIDATION_SECONDS)
        # Each change of phase can misplace one update of the counter, which is at most 26 J.
        assert totals["train_joules"] == pytest.approx(60 * STEP * 260, abs=3 * 26)
        assert totals["val_joules"] == pytest.approx(3 * VALIDATION_SECONDS * VALIDATION_WATTS, abs=3 * 26)
        assert totals["train_joules_per_sample"] == pytest.approx(totals["train_joules"] / (60 * 4))
        assert totals["val_joules_per_sample"] == pytest.approx(totals["val_joules"] / (3 * 4))
        assert totals["watts"] == pytest.approx(totals["joules"] / Clock.now)
        assert sum(series("energy/epoch_joules")) == pytest.approx(series("energy/joules")[-1])
        assert len(series("energy/epoch_val_watts")) == 3 and "cpu_joules" not in totals and not trainer.said
        assert trainer.callback_metrics["energy/joules"] == totals["joules"]

        trainer.test(Job(), loader(10), verbose=False)
        trainer.validate(Job(), loader(10), verbose=False)
        assert series("energy/test_watts") + series("energy/validate_watts") == pytest.approx([70, 70], rel=0.05)
        assert pickle.loads(pickle.dumps(monitor)).totals == totals

    on_stand_in(tmp_path, job)


def test_joules_per_sample_count_a_tuple_of_images_and_are_left_out_for_what_cannot_be_counted(tmp_path):
    def job():
        class AnyBatch(Job):
            def training_step(self, batch, batch_idx):
                return super().training_step([torch.ones(1, 2)], batch_idx)

        monitor = EnergyMonitor()
        images = DataLoader([torch.ones(3, 8, 8)] * 100, 16, collate_fn=tuple)
        make_trainer([monitor]).fit(AnyBatch(), images)
        assert monitor.totals["train_joules_per_sample"] == pytest.approx(monitor.joules / 100)
        make_trainer([monitor]).fit(AnyBatch(), DataLoader([torch.ones(4, 2), object()] * 5, None))
        assert monitor.joules and "train_joules_per_sample" not in monitor.totals

    on_stand_in(tmp_path, job)


def test_totals_of_two_ranks_survive_a_resume_in_mid_epoch(tmp_path):
    def job():
        ddp = {"devices": 2, "strategy": "ddp", "batches": 20}
        saver = ModelCheckpoint(".", "middle", every_n_train_steps=30)
        fit([EnergyMonitor(), saver], max_epochs=2, max_steps=30, enable_checkpointing=True, **ddp)
        monitor = EnergyMonitor()
        fit([monitor], max_epochs=2, ckpt_path="middle.ckpt", **ddp)
        return monitor.totals

    (totals, other), gpus = on_stand_in(tmp_path, job, {}, {}, ranks=2)
    assert totals == other and totals["joules"] == pytest.approx(sum(gpu.counter for gpu in gpus), abs=0.01)
    assert totals["seconds"] == pytest.approx(40 * STEP)
    assert totals["train_joules_per_sample"] == pytest.approx(totals["joules"] / (2 * 40 * 4))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_both_callbacks_under_gossip(tmp_path, ranks):
    def job():
        class Nodes(Job):
            def training_step(self, batch, batch_idx):
                return self.layer(batch[0]).pow(2).mean()

        class OncePerProcess(L.Callback):
            def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
                Job.training_step(module, batch, batch_idx)

        optimizer, monitor = PowerLimitOptimizer(warmup_steps=1, profile_steps=5, pl_step=100), EnergyMonitor()
        options = {"strategy": GossipStrategy(nodes=4), "devices": ranks, "batches": 4 * 130 // ranks}
        trainer = fit([OncePerProcess(), optimizer, monitor], Nodes(), **options)
        assert optimizer.chosen == {"Stand-in": 200} and trainer.logger.series("power/limit_watts")[-1] == 200
        assert monitor.totals["train_joules_per_sample"] == pytest.approx(monitor.joules / (4 * 130 * 4))
        return monitor.joules

    joules, gpus = on_stand_in(tmp_path, job, *[{}] * ranks, ranks=ranks)
    assert joules[0] == pytest.approx(sum(gpu.counter for gpu in gpus), abs=0.01)
    assert {gpu.limit for gpu in gpus} == {260}


def assert_one_warning_and_no_figure(word, module):
    optimizer, monitor = PowerLimitOptimizer(), EnergyMonitor()
    trainer = fit([optimizer, monitor], module, batches=5, max_epochs=2)
    (warning,) = trainer.said
    assert word in warning and trainer.global_step == 10
    assert monitor.joules is None and monitor.totals == {} and optimizer.chosen == {}
    assert not [key for row in trainer.logger.rows for key in row if key.startswith(("energy/", "power/"))]


def test_without_a_gpu_there_is_one_warning_and_no_figure():
    class Plain(Job):
        def training_step(self, batch, batch_idx):
            return self.layer(batch[0]).sum()

    def job():
        assert "zeus" not in sys.modules
        EnergyMonitor(), PowerLimitOptimizer()
        assert "zeus" not in sys.modules
        import zeus.device.cpu.rapl as rapl

        rapl.RAPL_DIR = rapl.CONTAINER_RAPL_DIR = "absent"
        assert_one_warning_and_no_figure("GPU", Plain())

    run_ranks(job, 1, env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize(
    ("gpu", "visible", "word"), [({}, "MIG-1234", "MIG"), ({"counts": 0}, "0", "Cannot read the energy of GPU 0")]
)
def test_a_gpu_that_cannot_be_read_gives_no_figure(tmp_path, gpu, visible, word):
    on_stand_in(
        tmp_path, lambda: assert_one_warning_and_no_figure(word, Job()), gpu, env={"CUDA_VISIBLE_DEVICES": visible}
    )


def test_a_counter_that_stands_still_or_fails_gives_no_total(tmp_path):
    def job():
        def lose(module):
            nvml_stand_in.gpus()[0].lost = module.current_epoch

        for module, word in [(Job(speeds=[100]), "did not move"), (Job(at_step=lose), "total energy is unknown")]:
            monitor = EnergyMonitor()
            (warning,) = fit([monitor], module, batches=10, max_epochs=3).said
            assert word in warning and monitor.joules is None

    on_stand_in(tmp_path, job)


def test_zeusd_sets_the_limits_and_reads_cpu_and_dram(tmp_path):
    def job():
        import zeus.device.cpu.rapl as rapl

        Path("rapl/intel-rapl:0").mkdir(parents=True)
        rapl.RAPL_DIR = "rapl"
        optimizer, monitor = PowerLimitOptimizer(power_limits=[200]), EnergyMonitor()
        with zeusd():
            trainer = fit([optimizer, monitor], batches=50)
        totals = monitor.totals
        assert not trainer.said and totals["seconds"] == pytest.approx(50 * 1.08 * STEP_SECONDS)
        assert totals["cpu_joules"] == pytest.approx(CPU_WATTS * totals["seconds"], rel=1e-4)
        assert totals["dram_joules"] == pytest.approx(DRAM_WATTS * totals["seconds"], rel=1e-4)
        assert totals["joules"] == pytest.approx(sum(totals[f"{kind}_joules"] for kind in ("gpu", "cpu", "dram")))

    _, (gpu,) = on_stand_in(tmp_path, job, {"permitted": 0})
    assert gpu.limit == 260


def test_rapl_alone_gives_a_figure_without_a_warning(tmp_path):
    def job():
        import zeus.device.cpu.rapl as rapl

        rapl.RAPL_DIR, package = "rapl", Path("rapl/intel-rapl:0")
        package.mkdir(parents=True)

        def write(name, value):
            Path("scratch").write_text(str(value))
            Path("scratch").replace(package / name)

        for name, value in {"name": "package-0", "max_energy_range_uj": 10**12, "energy_uj": 0}.items():
            write(name, value)
        monitor = EnergyMonitor()
        module = Job(at_step=lambda module: write("energy_uj", 3 * 10**6 * (module.global_step + 1)))
        assert not fit([monitor], module, batches=5).said
        assert monitor.joules == monitor.totals["cpu_joules"] == 15 and "gpu_joules" not in monitor.totals

    on_stand_in(tmp_path, job, env={"CUDA_VISIBLE_DEVICES": ""})


def test_a_users_own_cli_builds_both_from_yaml(monkeypatch):
    Path("config.yaml").write_text("""
trainer:
  callbacks:
    - class_path: litflock.callbacks.EnergyMonitor
    - class_path: litflock.callbacks.PowerLimitOptimizer
      init_args:
        power_limits: {A40: [200, 250]}
        optimum_selector: {class_path: zeus.optimizer.power_limit.ZeusCost, init_args: {eta_knob: 0.25}}
""")
    monkeypatch.setattr(sys, "argv", ["train", "--config", "config.yaml"])
    monitor, optimizer = LightningCLI(BoringModel, run=False).trainer.callbacks[:2]
    assert isinstance(monitor, EnergyMonitor)
    assert (optimizer.objective.eta_knob, optimizer.power_limits) == (0.25, {"A40": [200, 250]})


@pytest.mark.gpu(changes_power_limit=True)
def test_on_a_real_gpu():
    class Busy(Job):
        def training_step(self, batch, batch_idx):
            square = torch.randn(4096, 4096, device=self.device)
            return self.layer(batch[0]).pow(2).mean() + 0 * (square @ square).mean()

    def job():
        from litflock.callbacks.energy.devices import visible_gpus

        gpu, monitor = visible_gpus()[0], EnergyMonitor(cpu=False)
        limit, joules = gpu.milliwatts(), gpu.joules()
        fit([PowerLimitOptimizer(), monitor], Busy(), batches=2000, accelerator="cuda")
        assert 0 < monitor.joules <= gpu.joules() - joules and gpu.milliwatts() == limit

    run_ranks(job, 1)
