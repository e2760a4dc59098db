"""Hosts that share no disk resume from the checkpoint that one of them has."""

import shutil
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from own_hosts import records, run_hosts, sites, trainer_at
from plain_gossip import Classifier, assert_close, node_states
from torch.optim import Adam
from torch.optim.lr_scheduler import MultiStepLR
from torch.utils.data import DataLoader

from litflock.common.errors import UsageError
from litflock.datamodules import NodeDataModule


class Scheduled(Classifier):
    def configure_optimizers(self):
        optimizer = Adam(self.parameters(), 0.01)
        return [optimizer], [MultiStepLR(optimizer, [1, 2])]


class Remembers(Scheduled):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["hardest_cases"] = [1, 2]


def fit(me, epochs, strategy=None, path=None, kind=Scheduled):
    saver = ModelCheckpoint("saved", monitor="val_loss_consensus", save_top_k=2, save_last=True)
    callbacks = [saver, EarlyStopping("val_loss_consensus", patience=9)]
    trainer = trainer_at(me, strategy, max_epochs=epochs, enable_checkpointing=True, callbacks=callbacks)
    trainer.fit(kind(), NodeDataModule(sites(me, [8, 12]), sites(me, [4, 6]), batch_size=4), ckpt_path=path)
    return trainer


def resume(me, strategy):
    fit(me, 2, strategy)
    trainer = fit(me, 4, strategy, "last")
    states, best = node_states(trainer), Path(trainer.checkpoint_callback.best_model_path)
    waited = trainer.early_stopping_callback.wait_count
    (tested,) = trainer.test(Scheduled(), DataLoader(records(0, 4), 4), ckpt_path="best", verbose=False)
    return states, tested, best.relative_to(Path.cwd()), waited


@pytest.mark.parametrize("strategy", [{}, {"on_failure": "continue"}])
def test_a_host_with_no_checkpoint_goes_on_as_in_an_unbroken_run(strategy):
    results, unbroken = run_hosts(resume, strategy), fit(None, 4, strategy)
    assert list(Path("host1").iterdir()) == []
    best = Path(unbroken.checkpoint_callback.best_model_path)
    assert_close(results[1][0], node_states(unbroken))
    assert results[0][1:] == results[1][1:]
    assert results[1][2:] == (best.relative_to(Path.cwd()), unbroken.early_stopping_callback.wait_count)
    (tested,) = unbroken.test(Scheduled(), DataLoader(records(0, 4), 4), ckpt_path="best", verbose=False)
    assert results[1][1] == pytest.approx(tested)


def refusals(me):
    with pytest.raises(UsageError, match=r"There is no checkpoint at nowhere\.ckpt, and no other process has one"):
        fit(me, 1, path="nowhere.ckpt")
    trainer = fit(me, 2, kind=Remembers)
    with pytest.raises(UsageError, match=r"Rank 1 cannot read the checkpoint.*may not leave a site: hardest_cases"):
        fit(me, 3, path="last", kind=Remembers)
    if me:
        shutil.copy(next(Path("../host0/saved").glob("epoch=0*")), "own.ckpt")
    with pytest.raises(UsageError, match="rank 0 has one of step 6, rank 1 has one of step 3"):
        fit(me, 3, path="own.ckpt" if me else "last", kind=Remembers)
    return trainer.global_step


def test_a_checkpoint_that_is_missing_that_may_not_be_sent_or_that_differs_is_refused_at_both_hosts():
    assert run_hosts(refusals) == [6, 6]


def folders(me):
    trainer = trainer_at(me, logger=CSVLogger("logs"), enable_checkpointing=True)
    trainer.fit(Classifier(), NodeDataModule(sites(me, [8, 12]), batch_size=4))
    return trainer.checkpoint_callback.best_model_path


def test_hosts_that_do_share_a_disk_agree_on_the_checkpoints_path():
    first, second = run_hosts(folders, share_a_folder=True)
    assert first == second and Path("host0", first).is_file()
    assert [each.name for each in Path("host0").iterdir()] == ["logs"]
