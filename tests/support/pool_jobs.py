"""Callbacks that make a pool's jobs misbehave."""

import json
import os
import time
from pathlib import Path

import lightning as L
import torch


class Litter(L.Callback):
    """Leaves behind what it can."""

    def on_train_start(self, trainer, _):
        os.environ["LITTER"] = "1"
        torch.nn.Tanh.forward = lambda self, x: 0.5 * x
        torch.set_default_dtype(torch.float64)


class Stall(L.Callback):
    """The first time that rank 0 comes to `step`, it writes its process id to the file `stalled` and hangs."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.is_global_zero and trainer.global_step == self.step and not Path("stalled").exists():
            Path("stalling").write_text(str(os.getpid()))
            Path("stalling").rename("stalled")
            time.sleep(600)


def with_callback(name, **arguments):
    return f"--trainer.callbacks '{json.dumps([{'class_path': f'pool_jobs.{name}', 'init_args': arguments}])}'"
