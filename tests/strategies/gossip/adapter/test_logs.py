"""Logged values under gossip: whose values count, whose names win, and what they cost on a GPU."""

import csv
import math
import statistics
from pathlib import Path

import lightning as L
import pytest
import torch
from cuda_stand_in import StepTallies, cuda_stand_in
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.logger import DummyLogger
from plain_gossip import NODES, QUIET, Classifier, default_gossip, gossip, mlp, train_loader, val_loader
from ranks import run_ranks
from separate_runs import separate_runs
from torchmetrics import MeanMetric

from litflock.strategies import GossipStrategy


class Selective(Classifier):
    """Logs only the batches with a large sum, which some nodes never have."""

    def __init__(self):
        super().__init__(mlp)
        self.metric = MeanMetric()

    def training_step(self, batch, batch_idx):
        if batch[0].sum() > 8:
            self.metric.update(batch[0].sum())
            self.log("metric", self.metric, on_step=False, on_epoch=True)
            self.log("number", batch[0].sum(), on_step=False, on_epoch=True, batch_size=int(batch[1].sum()) + 1)
        return super().training_step(batch, batch_idx)


def train_selectively(devices):
    trainer = gossip(Selective(), devices=devices, max_epochs=1)
    return {key: value.item() for key, value in trainer.callback_metrics.items()}, trainer.strategy.node_metrics


def test_only_the_nodes_that_logged_a_key_count():
    trainers = separate_runs(Selective, train_loader(), max_epochs=1)
    for logged, by_node in [train_selectively(1), *run_ranks(train_selectively, 2, 2)]:
        for key in ("metric", "number"):
            plain = [float(trainer.callback_metrics.get(key, math.nan)) for trainer in trainers]
            present = [value for value in plain if not math.isnan(value)]
            assert 1 < len(present) < NODES
            assert by_node[key] == pytest.approx(plain, nan_ok=True, rel=1e-5)
            summary = [logged[key], logged[f"{key}_min"], logged[f"{key}_max"]]
            assert summary == pytest.approx([statistics.fmean(present), min(present), max(present)], rel=1e-5)


def test_the_users_names_win_over_ours():
    class Colliding(Classifier):
        def training_step(self, batch, batch_idx):
            self.log("error", float(self.trainer.strategy.current_node), on_step=False, on_epoch=True)
            self.log("error_min", 50.0, on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            self.log("error_max", 100.0)

    trainer = gossip(Colliding(mlp), logger=CSVLogger("."))
    with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["error"]]
    assert len(rows) == 2
    expected = {"error": 2, "error_min": 50, "error_max": 100, "error_min_of_nodes": 0, "error_max_of_nodes": 4}
    # When the first epoch's figures were made, the user had not yet logged error_max.
    assert float(rows[0]["error_max"]) == 100
    for logged in (trainer.callback_metrics, rows[1]):
        assert {key: float(logged[key]) for key in expected} == expected


def test_the_spread_over_nodes_is_logged_where_each_has_its_own_data():
    trainer = gossip(Classifier(mlp), val=train_loader(), max_epochs=1)
    spread = statistics.pstdev(trainer.strategy.node_metrics["val_loss"])
    assert trainer.callback_metrics["val_loss_std"].item() == pytest.approx(spread)
    assert "loss_std" not in trainer.callback_metrics


MISUSES = {
    "a dict": lambda module: module.log("odd", {"a": 1}),
    "two numbers": lambda module: module.log("odd", torch.ones(2)),
    "a string": lambda module: module.log("odd", "1"),
    "a median": lambda module: module.log("odd", 1.0, reduce_fx="median"),
    "no level": lambda module: module.log("odd", 1.0, on_step=False, on_epoch=False),
    "a loader's name": lambda module: module.log("odd/dataloader_idx_0", 1.0),
    "other arguments": lambda module: module.log("odd", 1.0) or module.log("odd", 1.0, prog_bar=True),
    "a stray metric": lambda module: module.log("odd", MeanMetric()),
    "returns a list": lambda module: [1.0],
    "returns no loss": lambda module: {"accuracy": 1.0},
}


@pytest.mark.parametrize("misuse", MISUSES.values(), ids=MISUSES)
def test_misuse_raises_what_lightning_does(misuse):
    class Misusing(Classifier):
        def training_step(self, batch, batch_idx):
            return misuse(self)

    with pytest.raises(Exception) as plain:
        L.Trainer(accelerator="cpu", max_epochs=1, **QUIET).fit(Misusing(mlp), train_loader())
    for fit in gossip, default_gossip:
        with pytest.raises(plain.type) as ours:
            fit(Misusing(mlp))
        assert str(ours.value) == str(plain.value)


class Recorder(DummyLogger):
    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step):
        self.rows += [(name, step, value) for name, value in metrics.items() if not is_ours(name)]


def is_ours(name):
    return name == "epoch" or any(each in name for each in ("gossip/", "_min", "_max", "_consensus", "_std"))


class Thorough(Classifier):
    test_step = None

    def training_step(self, batch, batch_idx):
        self.log("narrow", torch.tensor(0.1) * batch_idx, on_epoch=True)
        self.log("wide", torch.tensor(0.1, dtype=torch.float64) * batch_idx, on_epoch=True)
        self.log("number", batch_idx)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log(f"own{dataloader_idx}", batch[0].mean(), add_dataloader_idx=False)
        self.log("numbered", batch[0].mean(), on_step=True)


@pytest.mark.parametrize("options", [{"log_every_n_steps": 2}, {"fast_dev_run": 2}])
def test_one_node_logs_lightnings_names_steps_values_and_types(options):
    found = []
    for strategy in "auto", GossipStrategy(1):
        module, val = Thorough(mlp), [val_loader(), val_loader(seed=1)]
        trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=1, max_epochs=2, **QUIET, **options)
        trainer.loggers = [Recorder()]
        trainer.fit(module, val_loader(), val)
        metrics = {name: value for name, value in trainer.callback_metrics.items() if not is_ours(name)}
        rows = {(name, step): value for name, step, value in trainer.logger.rows}
        results = trainer.validate(module, val, verbose=False)
        found.append((metrics, rows, [{k: v for k, v in each.items() if not is_ours(k)} for each in results]))
    torch.testing.assert_close(*found)


class Mixed(Classifier):
    def training_step(self, batch, batch_idx):
        node = self.trainer.strategy.current_node
        if node != batch_idx:
            self.log("sum", batch[0].sum() if node else 1.5, on_step=True, on_epoch=True)
        return super().training_step(batch, batch_idx)


class History(L.Callback):
    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, *_):
        self.steps.append({key: value for key, value in trainer.callback_metrics.items() if "gossip" not in key})


def test_a_gpu_gives_the_same_values_and_waits_only_at_logging_steps():
    def train(*callbacks, **options):
        history = History()
        trainer = gossip(Mixed(mlp), callbacks=[history, *callbacks], log_every_n_steps=5, **options)
        return [{key: float(value) for key, value in step.items()} for step in history.steps], trainer

    expected, plain = train()
    with cuda_stand_in() as gpu:
        tallies = StepTallies(gpu)
        steps, trainer = train(tallies, accelerator="cuda")
    assert steps == [pytest.approx(step) for step in expected]
    assert trainer.strategy.node_metrics["sum_epoch"] == pytest.approx(plain.strategy.node_metrics["sum_epoch"])
    waits = [sum(count for place, count in step.syncs.items() if ".log" in place) for step in tallies.steps]
    # The third step ends an epoch, and the fifth is a logging step.
    assert waits[:5] == [0, 0, 1, 0, 1]
