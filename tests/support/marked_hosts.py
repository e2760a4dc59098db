"""Two hosts whose records, predictions, attributes, folders and errors all hold a marker. Run it as a script."""

import multiprocessing
import os
import sys
from contextlib import suppress
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from own_hosts import Elsewhere, Stream, become_host, records, trainer_at
from plain_gossip import Classifier
from ranks import free_port
from torch.utils.data import DataLoader
from torchmetrics import CatMetric

from litflock.datamodules import NodeDataModule

NUMBER, TEXT = 7654.321012345, "patient-Ada-Quill"
#: It is sent on purpose, to show that a leak would be seen.
CONTROL = 1928.3746556473


def marked(site, size):
    return [(x, y, NUMBER, TEXT) for x, y in records(site, size)]


class Predictions(CatMetric):
    def compute(self):
        return (super().compute() > 0).double().mean()


class Collector(L.Callback):
    def state_dict(self):
        return {"seen": [NUMBER, TEXT]}


class Marked(Classifier):
    def __init__(self):
        super().__init__()
        self.kept, self.predictions = [], Predictions().set_dtype(torch.float64)
        self.register_buffer("memory_bank", torch.zeros(2, dtype=torch.float64), persistent=False)

    def training_step(self, batch, batch_idx):
        self.kept.append(batch[2:])
        self.memory_bank[:] = batch[2][0]
        return {"loss": super().training_step(batch, batch_idx), "predictions": batch[2]}

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.kept.append(batch[2:])
        self.predictions.update(batch[2])
        self.log("positive", self.predictions, batch_size=len(batch[0]))
        return batch[2]

    test_step = validation_step

    def on_save_checkpoint(self, checkpoint):
        checkpoint["kept"] = [NUMBER, TEXT]


class WithPersonalLayer(Classifier):
    """One weight, the other's gradient and so its momentum, and the last host's `pos_weight` are the marker."""

    def __init__(self, me):
        super().__init__(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=1e-30))
        number = torch.tensor(NUMBER, dtype=torch.float64)
        self.own = torch.nn.ParameterDict({"unused": number.clone(), "used": torch.zeros_like(number)})
        self.register_buffer("pos_weight", number if me else torch.ones_like(number))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + NUMBER * (self.own.used - self.own.used.detach())


class Failing(Marked):
    def training_step(self, batch, batch_idx):
        raise ValueError(f"{batch[3][0]} has no diagnosis")


def by_site(me, sizes):
    return [marked(me, size) if site == me else Elsewhere(size) for site, size in enumerate(sizes)]


def work(me, port, strategy):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ["SENT_BYTES"] = str(Path(f"sent{me}").absolute())
    become_host(me, f"{TEXT}{me}")
    own = marked(me, 6 + 4 * me)
    for held_out in (DataLoader(Stream(own), 4), DataLoader(own, 4), None):
        data = NodeDataModule(by_site(me, [8, 12]), by_site(me, [6, 10]), batch_size=4)
        held_out, module = data.val_dataloader() if held_out is None else held_out, Marked()
        callbacks = [ModelCheckpoint(monitor="val_loss_consensus"), Collector()]
        trainer = trainer_at(me, strategy, enable_checkpointing=True, callbacks=callbacks, log_every_n_steps=1)
        trainer.fit(module, data.train_dataloader(), held_out)
        trainer.validate(module, held_out, verbose=False)
        trainer.test(module, held_out, verbose=False)
        trainer.save_checkpoint("last.ckpt")
    for path, epochs in (None, 1), ("personal.ckpt", 2):
        trainer = trainer_at(me, {**strategy, "personal": "own"}, max_epochs=epochs)
        trainer.fit(WithPersonalLayer(me), data.train_dataloader(), ckpt_path=path)
        trainer.save_checkpoint("personal.ckpt")
    trainer.strategy.all_gather(torch.tensor(CONTROL, dtype=torch.float64))
    with suppress(ValueError):
        trainer_at(me, strategy).fit(Failing(), DataLoader(Stream(own), 2))


if __name__ == "__main__":
    for options in ({}, {"on_failure": "continue"}):
        address, fork = free_port(), multiprocessing.get_context("fork")
        hosts = [fork.Process(target=work, args=(me, address, options), daemon=True) for me in range(2)]
        for host in hosts:
            host.start()
        for host in hosts:
            host.join(200)
        if any(host.exitcode != 0 for host in hosts):
            sys.exit(f"A host has failed or hangs, with {options}.")
