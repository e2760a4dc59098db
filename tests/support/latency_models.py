"""A user's own classes, for the commands that take import paths. Other processes import them too."""

import os
import signal
import time
from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from torch import nn


class Small(nn.Sequential):
    def __init__(self, num_classes, in_channels, image_size, fault=None, after=0, diary=None):
        super().__init__(
            nn.Flatten(), nn.Linear(in_channels * image_size**2, 8), nn.ReLU(inplace=True), nn.Linear(8, num_classes)
        )
        self.fault, self.calls_left, self.diary = fault, after, diary

    def forward(self, images):
        self.calls_left -= 1
        if self.calls_left < 0:
            self.go_wrong()
        if self.diary is None:
            return super().forward(images)
        start = time.perf_counter()
        time.sleep(0.002)
        outputs = super().forward(images)
        with Path(self.diary).open("a") as diary:
            print(start, time.perf_counter(), file=diary)
        return outputs

    def go_wrong(self):
        if self.fault == "crash":
            raise KeyError("the planted fault")
        if self.fault == "memory":
            torch.empty(2**58)
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "hold" and Path("hold").exists():
            Path("held.partial").write_text(str(os.getpid()))
            Path("held.partial").replace("held")
            time.sleep(600)


class Stranger(LightningModule):
    """Has no predict_step, and takes only images of one channel and four pixels a side."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 10)

    def forward(self, images):
        return self.layer(images.flatten(1))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
