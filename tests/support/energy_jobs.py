"""Training jobs on the stand-in GPUs. They run in processes of their own, since Zeus keeps its devices for good."""

import contextlib
import os
import warnings

import lightning as L
import nvml_stand_in
import torch
from ranks import run_ranks
from torch.utils.data import DataLoader, TensorDataset

from litflock.callbacks.energy import devices, ledger, window
from litflock.callbacks.energy import ranks as energy_ranks
from litflock.callbacks.energy.errors import DeviceError
from litflock.callbacks.energy.ranks import find_gpus
from litflock.power import measuring

STEP_SECONDS = 0.023
VALIDATION_SECONDS, VALIDATION_WATTS = 0.31, 70
#: How much slower a step is at each limit. Within 1.1, the least energy is at 200 W; with no bound, at 175 W.
SLOWDOWN = {300: 1, 275: 1.005, 250: 1.02, 225: 1.045, 200: 1.08, 175: 1.16, 150: 1.45, 125: 2.0, 100: 3.0}


def slowdown(watts):
    return SLOWDOWN.get(watts, 1.01)


class Clock:
    now = 0.0

    @classmethod
    def read(cls):
        return cls.now


def plug_in():
    """Load the stand-in, and let the callbacks tell the time by it."""
    nvml_stand_in.load()
    Clock.now = max(gpu.clock for gpu in nvml_stand_in.gpus())
    ledger.perf_counter = window.perf_counter = Clock.read
    energy_ranks.find_gpus = find_driven_gpus
    measuring._gpu_that_trains = lambda gpus, device: gpus[:1]


def find_driven_gpus(trainer, indices):
    """The jobs compute on the CPU and drive the stand-in by hand, so each rank names the card that it stands for."""
    if indices is None and trainer.strategy.root_device.type == "cpu":
        with contextlib.suppress(DeviceError):
            indices = [trainer.local_rank % len(devices.visible_gpus())]
    return find_gpus(trainer, indices)


def spend(indices, seconds, watts):
    Clock.now += seconds
    for index in indices:
        gpu = nvml_stand_in.gpus()[index]
        gpu.demand, gpu.clock = watts, Clock.now
        nvml_stand_in.load().standInAdvance(index)


class Job(L.LightningModule):
    """Each step takes as long as the slowest GPU needs. `speeds` scales each GPU's time, `at_step` runs after it."""

    def __init__(self, width=2, speeds=None, at_step=None, drives=None):
        super().__init__()
        self.layer = torch.nn.Linear(2, width)
        self.speeds, self.at_step, self.drives = speeds or [1], at_step, drives

    def driven(self):
        if self.drives is not None:
            return self.drives
        return [self.global_rank] if self.global_rank < len(nvml_stand_in.gpus()) else []

    def training_step(self, batch, batch_idx):
        gpus = nvml_stand_in.gpus()
        pace = max(slowdown(gpu.limit) / speed for gpu, speed in zip(gpus, self.speeds * len(gpus), strict=False))
        spend(self.driven(), STEP_SECONDS * pace, 280)
        if self.at_step:
            self.at_step(self)
        return self.layer(batch[0]).pow(2).mean()

    def validation_step(self, batch, batch_idx):
        spend(self.driven(), VALIDATION_SECONDS, VALIDATION_WATTS)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def loader(batches, batch_size=4):
    return DataLoader(TensorDataset(torch.ones(batches * batch_size, 2)), batch_size)


class Logs(L.pytorch.loggers.Logger):
    name = version = "logs"

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(dict(metrics))

    def log_hyperparams(self, params):
        pass

    def series(self, key):
        return [row[key] for row in self.rows if key in row]


def make_trainer(callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    usual = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "num_sanity_val_steps": 0, "logger": Logs()}
    return L.Trainer(callbacks=callbacks, **{**quiet, **usual, **options})


def fit(callbacks, module=None, batches=300, batch_size=4, validate=False, ckpt_path=None, **options):
    """Returns the trainer, with the warnings of litflock and Zeus as `said`."""
    trainer = make_trainer(callbacks, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train = loader(batches * trainer.num_devices, batch_size)
        val = loader(trainer.num_devices) if validate else None
        trainer.fit(module or Job(), train, val, ckpt_path=ckpt_path)
    trainer.said = [str(each.message) for each in caught if "energy" in each.filename or "zeus" in each.filename]
    return trainer


def on_stand_in(folder, function, *settings, ranks=1, env=None):
    """Run `function` on each rank of a machine with one GPU per dict of `settings`. Returns results and GPUs."""
    machine = nvml_stand_in.create(folder, *(settings or [{}]))
    results = run_ranks(plugged_in(folder, function), ranks, env={**machine, **(env or {})})
    return results, nvml_stand_in.gpus(machine)


def plugged_in(folder, function):
    def job():
        os.chdir(folder)
        plug_in()
        return function()

    job.__module__ = function.__module__  # which is sent by value, while this module is imported
    return job
