"""A checkpoint is one whole file, however large it is, and survives what people do with files."""

import mmap
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from plain_gossip import Classifier, assert_close, average_of, gossip, node_states, trainer_for, val_loader
from ranks import run_ranks

from litflock.strategies.gossip.adapter import saving
from litflock.strategies.gossip.site.records import collecting

SHARDED = {"algorithm": "relay", "sharded_checkpoints": True}


def module():
    return Classifier(optimizer=torch.optim.AdamW)


def train(devices, save=None, strategy=SHARDED, **options):
    trainer = gossip(module(), devices=devices, strategy=strategy, accumulate_grad_batches=2, **options)
    if save:
        trainer.save_checkpoint(save)
    return node_states(trainer), trainer.strategy.bytes_sent


def test_they_resume_on_any_number_of_processes_and_the_average_needs_no_litflock():
    states, _ = run_ranks(lambda n: train(n, save="half.ckpt", max_epochs=1), 2, 2)[0]
    assert [each.name for each in Path().iterdir()] == ["half.ckpt"]
    stored = torch.load("half.ckpt", weights_only=True)
    assert_close([record["tensors"] for record in stored["gossip"]["nodes"]], states, 0)
    assert_close(stored["state_dict"], average_of(states))
    whole = train(1)
    assert_close(train(1, ckpt_path="half.ckpt"), whole)
    assert_close(run_ranks(lambda n: train(n, ckpt_path="half.ckpt"), 3, 3)[2], whole)


def by_size(devices):
    through_file, calls = collecting._through_file, []
    collecting._through_file = lambda *args: calls.append(args) or through_file(*args)
    train(devices, "small.ckpt", {}, max_epochs=1)
    assert not calls
    collecting.IN_MEMORY_BYTES = 1000
    train(devices, "large.ckpt", {}, max_epochs=1)
    assert calls


def test_only_large_jobs_go_through_a_scratch_file_and_are_mapped_when_they_load(monkeypatch):
    run_ranks(by_size, 2, 2)
    expected = train(1, strategy={}, ckpt_path="small.ckpt")
    monkeypatch.setattr(saving, "IN_MEMORY_BYTES", 1000)
    assert_close(train(1, strategy={}, ckpt_path="large.ckpt"), expected, 0)


def test_a_copy_outlives_later_saves_and_a_moved_file_needs_nothing_beside_it():
    def saver():
        return [ModelCheckpoint("run", "last", enable_version_counter=False)]

    states, _ = train(1, max_epochs=1, enable_checkpointing=True, callbacks=saver())
    shutil.copy("run/last.ckpt", "run/backup.ckpt")
    whole = train(1, ckpt_path="run/backup.ckpt", enable_checkpointing=True, callbacks=saver())
    shutil.move("run/backup.ckpt", "moved.ckpt")
    shutil.rmtree("run")
    assert_close(train(1, ckpt_path="moved.ckpt"), whole, 0)
    trainer = trainer_for()
    trainer.validate(module(), val_loader(), ckpt_path="moved.ckpt", verbose=False)
    assert_close(node_states(trainer), states, 0)


def test_a_save_leaves_an_earlier_releases_folder_to_the_copies_that_need_it():
    Path("last.ckpt.nodes/0123").mkdir(parents=True)
    train(1, "last.ckpt", max_epochs=1)
    assert Path("last.ckpt.nodes/0123").is_dir()


def killed_while_saving(moment):
    """A save maps its scratch file, flushes the new one and renames that. The kill comes around one of those."""
    trainer, calls = gossip(module(), strategy=SHARDED, accumulate_grad_batches=2, max_epochs=2), iter(range(99))

    def deadly(call):
        def wrapper(*args, **kwargs):
            for is_before in (True, False):
                if next(calls) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)
                if is_before:
                    result = call(*args, **kwargs)
            return result

        return wrapper

    mmap.mmap, os.fsync, os.replace = deadly(mmap.mmap), deadly(os.fsync), deadly(os.replace)
    trainer.save_checkpoint("last.ckpt")


@pytest.mark.slow
def test_a_kill_at_any_moment_of_a_save_leaves_a_whole_checkpoint():
    expected, epochs = train(1, max_epochs=3), []
    for moment in range(6):
        train(1, "last.ckpt", max_epochs=1)
        process = multiprocessing.get_context("fork").Process(target=killed_while_saving, args=[moment])
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        epochs.append(torch.load("last.ckpt", weights_only=True)["gossip"]["position"]["epoch"])
        assert_close(train(1, ckpt_path="last.ckpt", max_epochs=3), expected, 0)
    assert epochs == [0, 0, 0, 0, 0, 1]
