"""A clock that moves only when told to, and a module whose phases take known times on it."""

import lightning.pytorch as L
import torch

DELAYS = {"data": 0.007, "copy": 0.002, "forward": 0.011, "backward": 0.023, "optimizer": 0.005}


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


class SlowData(torch.utils.data.Dataset):
    """Each item is a whole batch of four."""

    def __init__(self, clock, batches, delay=DELAYS["data"]):
        self.clock, self.batches, self.delay = clock, batches, delay

    def __len__(self):
        return self.batches

    def __getitem__(self, index):
        self.clock.sleep(self.delay)
        return torch.ones(4, 2)


def slow_loader(clock, batches, delay=DELAYS["data"]):
    return torch.utils.data.DataLoader(SlowData(clock, batches, delay), batch_size=None)


class SlowSGD(torch.optim.SGD):
    def __init__(self, parameters, clock):
        super().__init__(parameters, lr=0.01)
        self.clock = clock

    def step(self, closure=None):
        loss = super().step(closure)
        self.clock.sleep(DELAYS["optimizer"])
        return loss


class SlowModule(L.LightningModule):
    """`forward_delays` are the forward times of the first steps."""

    def __init__(self, clock, manual=False, forward_delays=()):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
        self.clock, self.forward_delays = clock, list(forward_delays)
        self.automatic_optimization = not manual

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        self.clock.sleep(DELAYS["copy"])
        return batch

    def forward(self, batch):
        self.clock.sleep(self.forward_delays.pop(0) if self.forward_delays else DELAYS["forward"])
        return self.layer(batch).sum()

    def training_step(self, batch):
        loss = self(batch)
        loss.register_hook(lambda _: self.clock.sleep(DELAYS["backward"]))
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch):
        self(batch)

    def test_step(self, batch):
        self(batch)

    def configure_optimizers(self):
        return SlowSGD(self.parameters(), self.clock)


def quiet_trainer(*callbacks, **flags):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": 1}
    defaults = {**quiet, "enable_model_summary": False, "accelerator": "cpu", "devices": 1}
    return L.Trainer(callbacks=list(callbacks), **{**defaults, **flags})
