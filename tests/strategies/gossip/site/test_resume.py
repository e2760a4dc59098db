import os
import random
import signal
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from plain_gossip import (
    QUIET,
    Classifier,
    assert_close,
    average_of,
    default_gossip,
    gossip,
    images,
    node_states,
    train_loader,
    trainer_for,
    val_loader,
)
from ranks import run_ranks, start_ranks, stop_ranks
from torch.utils.data import DataLoader, IterableDataset

from litflock.common.errors import UsageError
from litflock.strategies.gossip.errors import DivergedError


def scheduled(parameters):
    optimizer = torch.optim.SGD(parameters, 0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def train(saver=None, devices=1, data=None, callbacks=(), algorithm="qg-gutm", **options):
    options = {"max_epochs": 3, **options, "devices": devices, "enable_checkpointing": bool(saver)}
    callbacks = [*callbacks, *([ModelCheckpoint(**saver)] if saver else [])]
    strategy = {"algorithm": algorithm, "final_rounds": 2, "fuse": True}
    data = train_loader(shuffle=True) if data is None else data
    trainer = gossip(
        Classifier(optimizer=scheduled), data, val_loader(), strategy=strategy, callbacks=callbacks, **options
    )
    return node_states(trainer), trainer.strategy.bytes_sent, trainer.lightning_module.state_dict()


class Stream(IterableDataset):
    def __iter__(self):
        data = images(60, 0)
        return (data[index] for index in torch.randperm(60))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("when", "options"),
    [
        ({}, {}),
        ({"every_n_train_steps": 1}, {}),
        ({"every_n_train_steps": 1}, {"data": DataLoader(Stream(), 4)}),
        ({}, {"data": DataLoader(Stream(), 4)}),
        ({}, {"max_steps": 8}),
        ({"save_on_train_epoch_end": False}, {}),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 1, "accumulate_grad_batches": 2}),
    ],
    ids=["epoch", "step", "stream-step", "stream-epoch", "max-steps", "validation", "mid-accumulation"],
)
def test_every_checkpoint_resumes_to_the_same_bits(when, options):
    whole = train({"dirpath": "all", "filename": "{step:02}", "save_top_k": -1, **when}, **options)
    paths = sorted(Path("all").iterdir())
    assert len(paths) >= 3
    for path in {*paths[:4], paths[-1]}:
        assert_close(train(ckpt_path=path, **options), whole, 0)


@pytest.mark.slow
@pytest.mark.parametrize("when", [{}, {"every_n_train_steps": 1}, {"save_on_train_epoch_end": False}])
def test_a_chain_of_resumes_loses_no_validation_or_plateau_update(when):
    def on_plateau(parameters):
        optimizer = torch.optim.SGD(parameters, 0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}

    def run(folder, ckpt_path=None):
        saver = ModelCheckpoint(folder, "{step:02}", save_top_k=-1, **when)
        options = {"callbacks": [saver], "enable_checkpointing": True, "max_epochs": 4, "ckpt_path": ckpt_path}
        trainer = default_gossip(Classifier(optimizer=on_plateau), train_loader(shuffle=True), val_loader(), **options)
        return node_states(trainer), trainer.optimizers[0].param_groups[0]["lr"]

    whole, step = run("0"), 0
    assert whole[1] == 0.1 / 8
    for link in range(3):
        path = min(path for path in Path(str(link)).iterdir() if int(path.stem[-2:]) >= max(3, step + 1))
        step = int(path.stem[-2:])
        assert_close(run(str(link + 1), path), whole, 0)


def test_a_run_cut_by_max_steps_and_saved_afterwards_goes_on():
    default_gossip(Classifier(), train_loader(shuffle=True), max_steps=4).save_checkpoint("cut.ckpt")
    resumed = default_gossip(Classifier(), train_loader(shuffle=True), max_steps=6, max_epochs=-1, ckpt_path="cut.ckpt")
    assert_close(node_states(resumed), node_states(default_gossip(Classifier(), train_loader(shuffle=True))), 0)


def save_then_resume(devices, algorithm, ckpt_path):
    saver = {"dirpath": f"{algorithm}{devices}", "filename": "{step}", "every_n_train_steps": 4, "save_top_k": -1}
    return train(saver, devices, algorithm=algorithm, ckpt_path=ckpt_path)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["qg-gutm", "relay"])
def test_a_resume_on_another_number_of_processes(algorithm):
    whole, _ = run_ranks(save_then_resume, 2, 2, algorithm, None)
    assert_close(save_then_resume(1, algorithm, f"{algorithm}2/step=4.ckpt"), whole)
    assert_close(run_ranks(save_then_resume, 3, 3, algorithm, f"{algorithm}1/step=8.ckpt")[2], whole)


def train_until_killed(moment, in_write):
    calls, save = [], torch.save

    def die_at_the_moment(*_):
        calls.append(1)
        if len(calls) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def half_save(content, stream, **options):
        save(content, stream, **options)
        if not hasattr(stream, "name"):
            return
        if len(calls) + 1 == moment:
            stream.truncate(stream.tell() // 2)
        die_at_the_moment()

    class Killer(L.Callback):
        reads_gradients = False
        on_train_batch_start = on_after_backward = on_before_optimizer_step = on_validation_start = die_at_the_moment

    if in_write:
        torch.save = half_save
    saver = {"dirpath": ".", "filename": "last", "every_n_train_steps": 1, "enable_version_counter": False}
    resume = "last.ckpt" if Path("last.ckpt").exists() else None
    return train(saver, 2, callbacks=[] if in_write else [Killer()], ckpt_path=resume)


@pytest.mark.slow
def test_a_run_killed_at_random_moments_resumes_to_the_same_bits():
    whole, _ = run_ranks(train, 2, None, 2)
    moments = random.Random(0)
    for in_write in (False, True, False, True):
        started = start_ranks(train_until_killed, 2, 2 if in_write else moments.randint(6, 14), in_write)
        started[0][0].join(200)
        assert started[0][0].exitcode == -signal.SIGKILL
        stop_ranks(started)
    assert 3 <= torch.load("last.ckpt", weights_only=True)["global_step"] < 9
    assert_close(run_ranks(train_until_killed, 2, 0, True)[0], whole, 0)


@pytest.fixture
def saved():
    trainer = gossip(Classifier(), max_epochs=1)
    trainer.save_checkpoint("saved.ckpt")
    return trainer


def test_a_checkpoint_holds_the_average_and_needs_no_litflock(saved):
    assert b"litflock" not in Path("saved.ckpt").read_bytes()
    assert_close(Classifier.load_from_checkpoint("saved.ckpt").state_dict(), average_of(node_states(saved)))
    plain = L.Trainer(**QUIET, accelerator="cpu", max_epochs=2)
    plain.fit(Classifier(), val_loader(), ckpt_path="saved.ckpt")
    plain.save_checkpoint("plain.ckpt")
    assert gossip(Classifier(), max_epochs=3, ckpt_path="plain.ckpt").global_step == 3 + 2 + 3


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        ({"nodes": 6}, "nodes 5, but this run has 6"),
        ({"graph": "full"}, "graph 'ring', but this run has 'full'"),
        ({"algorithm": "qg-gutm"}, "algorithm 'dsgd', but this run has 'qg-gutm'"),
        ({"averaging_rate": 0.5}, "averaging rate 1.0"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(saved, strategy, message):
    with pytest.raises(UsageError, match=message):
        gossip(Classifier(), strategy=strategy, ckpt_path="saved.ckpt")


def test_a_truncated_or_newer_checkpoint_is_refused(saved):
    whole = Path("saved.ckpt").read_bytes()
    for length in (0, 10, len(whole) // 2, len(whole) - 1):
        Path("cut.ckpt").write_bytes(whole[:length])
        with pytest.raises(UsageError, match="truncated"):
            gossip(Classifier(), ckpt_path="cut.ckpt")
    newer = torch.load("saved.ckpt", weights_only=True)
    newer["gossip"]["format_version"] += 1
    torch.save(newer, "newer.ckpt")
    with pytest.raises(UsageError, match="Upgrade litflock"):
        gossip(Classifier(), ckpt_path="newer.ckpt")


class Poisoned(Classifier):
    def training_step(self, batch, batch_idx):
        is_due = self.global_step == 4 and self.trainer.strategy.current_node == 3
        return super().training_step(batch, batch_idx) * (torch.nan if is_due else 1)


def test_a_node_that_turns_nan_is_named_before_it_spreads_and_the_last_checkpoint_stays():
    savers = [ModelCheckpoint(".", "last", save_on_exception=True), OnExceptionCheckpoint(".", "last")]
    trainer = trainer_for(callbacks=savers, enable_checkpointing=True)
    with pytest.raises(DivergedError, match="gradient of node 3 at step 4"):
        trainer.fit(Poisoned(), train_loader())
    assert all(trainer.strategy.map_nodes(lambda module: module.model[0].weight.isfinite().all()))
    (path,) = Path().glob("*.ckpt")
    assert torch.load(path, weights_only=True)["global_step"] == 3
