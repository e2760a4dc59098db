"""The training runs behind `litflock power profile`."""

import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device

from litflock import catalog
from litflock.callbacks import PowerLimitOptimizer
from litflock.callbacks.energy.devices import Gpu, gpus_of_rank, visible_gpus
from litflock.callbacks.energy.errors import DeviceError
from litflock.callbacks.energy.profiles import probe_rows
from litflock.callbacks.energy.ranks import samples_in
from litflock.callbacks.energy.window import Wattmeter
from litflock.common.errors import UsageError
from litflock.launching.lightning import fit, plain_trainer, quiet_lightning
from litflock.outputs.terminal import warn
from litflock.power.config import ProfileConfig, numbers

Header = dict[str, Any]
Rows = list[dict[str, Any]]
#: Small, so that the weights stay finite on one repeated batch. A GPU draws less power on NaN.
LEARNING_RATE = 1e-4
ENOUGH_STEPS = 10**7


class _StopAfterSearch(Callback):
    def __init__(self, optimizer: PowerLimitOptimizer) -> None:
        self.optimizer = optimizer

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        trainer.should_stop = not self.optimizer.searching


def measure(config: ProfileConfig, save: Callable[[Header, Rows], None]) -> tuple[Header, Rows]:
    """A profile's header and rows. The batch stays on the device, so that loading data takes no part."""
    device = torch.device("cuda", config.gpu) if torch.cuda.is_available() else torch.device("cpu")
    gpu = _find_gpu(config.gpu, device)
    header: Header = {}
    rows: Rows = []
    for size in numbers("batch_sizes", config.batch_sizes):
        try:
            optimizer = _try_every_limit(config, size, device)
        except torch.OutOfMemoryError:
            if not rows:
                raise UsageError(f"A batch of {size} does not fit {gpu}. Give smaller --batch_sizes.") from None
            warn(f"A batch of {size} does not fit {gpu}, so the profile ends below it.")
            break
        if not optimizer.chosen:
            raise UsageError(f"The measurement of {gpu} stopped at a batch of {size}. The warning above says why.")
        if not header:
            header = {key: value for key, value in optimizer.subject.items() if key != "batch_size"}
            header["idle_watts"] = _idle_watts(gpu)
        rows += [{"batch_size": size, **row} for row in probe_rows(optimizer.probes)]
        save(header, rows)
        print(f"Measured a batch of {size} at {len(optimizer.probes)} limits", file=sys.stderr)
    return header, rows


def _find_gpu(index: int, device: torch.device) -> Gpu:
    try:
        gpus = visible_gpus()
        if not 0 <= index < len(gpus):
            raise UsageError(f"--gpu is {index}, but {len(gpus)} GPUs are visible, numbered from 0.")
        (gpu,) = _gpu_that_trains(gpus, device)
    except DeviceError as error:
        raise UsageError(f"{error} Profiling needs one; `litflock power replay` works without.") from None
    return gpu


def _gpu_that_trains(gpus: list[Gpu], device: torch.device) -> list[Gpu]:
    if device.type != "cuda":
        raise DeviceError("This torch has no CUDA, so it cannot train on a GPU.")
    return gpus_of_rank(gpus, device, None)


def _try_every_limit(config: ProfileConfig, size: int, device: torch.device) -> PowerLimitOptimizer:
    module, batch = _module_and_batch(config, size)
    optimizer = PowerLimitOptimizer(
        objective="energy",
        power_limits=numbers("power_limits", config.power_limits),
        pl_step=config.pl_step,
        exhaustive=True,
        warmup_steps=config.warmup_steps,
        profile_steps=config.profile_steps,
        strict=True,
    )
    data = LightningDataModule()
    data.train_dataloader = lambda: itertools.repeat(move_data_to_device(batch, device))  # type: ignore[method-assign]
    with quiet_lightning():
        trainer = plain_trainer(
            accelerator=device.type,
            devices=[config.gpu] if device.type == "cuda" else 1,
            precision=config.precision,
            callbacks=[optimizer, _StopAfterSearch(optimizer)],
            max_steps=ENOUGH_STEPS,
            limit_val_batches=0,
        )
        fit(trainer, module, data, None)
    return optimizer


def _module_and_batch(config: ProfileConfig, size: int) -> tuple[LightningModule, Any]:
    if catalog.is_import_path(config.dataset):
        data = catalog.build_data(config.dataset, config.data_dir, size)
        data.prepare_data()
        data.setup("fit")
        shape, batch = catalog.shape_of(data), next(iter(data.train_dataloader()))
        if (found := samples_in(batch)) not in (0, size):
            raise UsageError(f"{config.dataset} gives a batch of {found}, not {size}. Give smaller --batch_sizes.")
    else:
        shape = catalog.usual_shape(config.dataset)
        assert shape.channels and shape.image_size and shape.classes
        shape.check_batch(size)
        images = torch.randn(size, shape.channels, shape.image_size, shape.image_size)
        batch = [images, torch.randint(shape.classes, (size,))]
    rate = None if catalog.has_own_training(config.arch) else LEARNING_RATE
    return catalog.build_module(config.arch, shape, norm=config.norm, lr=rate), batch


def _idle_watts(gpu: Gpu) -> float | None:
    """Taken right after training, while the clocks are as high as in a wait within a step."""
    meter = Wattmeter(gpu.joules)
    try:
        meter.resume()
        while meter.watts is None and not meter.stuck:
            time.sleep(0.01)
            meter.poll()
    except DeviceError as error:
        raise UsageError(str(error)) from None
    finally:
        gpu.close()
    return meter.watts
