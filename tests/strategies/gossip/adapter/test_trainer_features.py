"""One test per row of the table of metrics, callbacks and Trainer calls in docs/modules.md."""

import csv
import pickle
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from plain_gossip import (
    NODES,
    QUIET,
    Classifier,
    PlainGossip,
    assert_close,
    average_of,
    gossip,
    loss_of,
    node_states,
    train_loader,
    trainer_for,
    val_loader,
)
from ranks import run_ranks
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score, MulticlassRecall
from torchmetrics.functional.classification import multiclass_f1_score

from litflock.common.errors import UsageError
from litflock.strategies import GossipStrategy


class WithMetrics(Classifier):
    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(3, average="micro")
        self.scores = MetricCollection({"f1": MulticlassF1Score(3), "recall": MulticlassRecall(3)}, prefix="val_")
        self.hits = []

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.accuracy(logits, batch[1])
        self.hits.append((logits.argmax(1) == batch[1]).double().mean().item())
        self.log("acc", self.accuracy, on_step=True, on_epoch=True)
        return torch.nn.functional.cross_entropy(logits, batch[1])

    def validation_step(self, batch, batch_idx):
        self.scores.update(self(batch[0]), batch[1])
        self.log_dict(self.scores)
        self.log("world", float(len(self.all_gather(torch.ones(1)))), sync_dist=True)


def train_with_metrics(devices):
    trainer = gossip(WithMetrics(), val=val_loader(), devices=devices, log_every_n_steps=1)
    return trainer.strategy.node_metrics, trainer.strategy.map_nodes(lambda module: module.hits)


def test_torchmetrics_and_collections_are_per_node():
    x, y = val_loader().dataset.tensors
    f1 = [multiclass_f1_score(model.eval()(x), y, 3).item() for model in PlainGossip(Classifier()).run().models]
    for metrics, hits in [train_with_metrics(1), *run_ranks(train_with_metrics, 2, 2)]:
        assert metrics["val_f1"] == pytest.approx(f1)
        assert metrics["acc_step"] == pytest.approx([node[-1] for node in hits])
        assert metrics["acc_epoch"] == pytest.approx([sum(node[3:]) / 3 for node in hits])
        assert metrics["world"] == [1] * NODES


def test_loggers_get_means_at_lightnings_steps_and_nodes_on_request():
    class Stepwise(Classifier):
        def validation_step(self, batch, batch_idx):
            self.log("index", float(batch_idx), on_step=True, on_epoch=True, reduce_fx="sum")

    def rows(trainer):
        trainer.fit(Stepwise(), *loaders)
        with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
            return list(csv.DictReader(file))

    options, loaders = {"max_epochs": 2, "log_every_n_steps": 2}, (train_loader(), val_loader())
    ours = rows(trainer_for(logger=CSVLogger("."), strategy={"log_per_node": True}, **options))
    theirs = rows(L.Trainer(**{**QUIET, "logger": CSVLogger(".")}, accelerator="cpu", limit_train_batches=3, **options))
    for key in ("loss_step", "loss_epoch", "index_step", "index_epoch"):
        assert [row["step"] for row in ours if row[key]] == [row["step"] for row in theirs if row[key]]
    for key in ("index_step", "index_epoch"):
        assert [row[key] for row in ours if row[key]] == [row[key] for row in theirs if row[key]]
    losses = PlainGossip(Classifier()).run().logged[3]["loss"]
    assert [float(row["loss_step_node3"]) for row in ours if row["loss_step"]] == pytest.approx(losses[1::2])


def test_several_validation_loaders_and_validate_test_and_predict():
    module, loaders = Classifier(), [val_loader(), val_loader(seed=5)]
    trainer = gossip(module, val=loaders)
    plain = PlainGossip(Classifier()).run()
    for index, results in enumerate(trainer.validate(module, loaders, verbose=False)):
        losses = [loss_of(state, loaders[index]) for state in plain.states]
        assert results[f"val_loss_max/dataloader_idx_{index}"] == pytest.approx(max(losses))
        assert results[f"val_loss_consensus/dataloader_idx_{index}"] == pytest.approx(
            loss_of(plain.average, loaders[index])
        )
        assert len(results) == 4
    x = val_loader().dataset.tensors[0]
    assert_close(torch.cat(trainer.predict(module, val_loader())), module.eval()(x))
    (results,) = trainer.test(module, val_loader(), verbose=False)
    assert results["test_loss_min"] == pytest.approx(min(map(loss_of, plain.states)))
    assert_close(module.state_dict(), plain.average)

    module.load_state_dict(Classifier(seed=3).state_dict())
    (results,) = trainer.test(module, val_loader(), verbose=False)
    assert results["test_loss_min"] == results["test_loss_max"] == pytest.approx(loss_of(module.state_dict()))


def stop_early(devices):
    monitor = {"monitor": "val_loss_consensus"}
    best = callbacks.ModelCheckpoint("best", **monitor)
    options = {"callbacks": [best, callbacks.EarlyStopping(patience=1, **monitor)], "enable_checkpointing": True}
    trainer = gossip(Classifier(), val=val_loader(), devices=devices, max_epochs=20, **options)
    (results,) = trainer.test(dataloaders=val_loader(), ckpt_path="best", verbose=False)
    return trainer.current_epoch, best.best_model_path, results


def test_model_checkpoint_and_early_stopping_follow_the_average_model():
    plain, history = PlainGossip(Classifier()), []
    while len(history) < 2 or history[-1][0] < history[-2][0]:
        history.append((loss_of(plain.run(1).average), max(map(loss_of, plain.states))))
    for epochs, path, results in [stop_early(1), *run_ranks(stop_early, 2, 2)]:
        assert epochs == len(history)
        assert loss_of(Classifier.load_from_checkpoint(path).state_dict()) == pytest.approx(history[-2][0])
        assert (results["test_loss_consensus"], results["test_loss_max"]) == pytest.approx(history[-2])


def test_weight_averaging_is_per_node_and_resumes():
    class Plain(PlainGossip):
        def mix(self):
            super().mix()
            for ema, model in zip(emas, self.models, strict=True):
                ema.update_parameters(model)

    emas = [AveragedModel(Classifier(), avg_fn=get_ema_avg_fn(0.7), use_buffers=True) for _ in range(NODES)]
    Plain(Classifier()).run()
    expected = [ema.module.state_dict() for ema in emas]

    def train(folder, **options):
        both = [callbacks.EMAWeightAveraging(decay=0.7), callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)]
        return gossip(Classifier(), val=val_loader(), callbacks=both, enable_checkpointing=True, **options)

    trainer = train("whole")
    assert_close(node_states(trainer), expected)
    assert trainer.strategy.node_metrics["val_loss"] == pytest.approx(list(map(loss_of, expected)))
    assert_close(torch.load("whole/epoch=1.ckpt", weights_only=True)["state_dict"], average_of(expected))
    assert_close(node_states(train("resumed", ckpt_path="whole/epoch=0.ckpt")), node_states(trainer), 0)


class Clamp(L.Callback):
    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        pl_module.model[0].weight.data.clamp_(-0.1, 0.1)


def test_a_callback_that_edits_weights_is_stopped_unless_it_runs_per_node():
    class Clamping(Classifier):
        def on_train_batch_end(self, *_):
            self.model[0].weight.data.clamp_(-0.1, 0.1)

    with pytest.raises(UsageError, match="runs_per_node"):
        gossip(Classifier(), callbacks=[Clamp()])
    clamp = Clamp()
    clamp.runs_per_node = True
    assert_close(node_states(gossip(Classifier(), callbacks=[clamp])), PlainGossip(Clamping()).run().states)


def test_what_a_callback_sets_on_the_module_reaches_every_node():
    class Setter(L.Callback):
        def on_train_start(self, trainer, pl_module):
            pl_module.load_state_dict(Classifier(seed=4).state_dict())

        def on_train_epoch_start(self, trainer, pl_module):
            pl_module.temperature = trainer.current_epoch
            self.log("from_callback", 5.0)

    trainer = gossip(Classifier(), val=val_loader(), callbacks=[Setter()])
    assert trainer.strategy.map_nodes(lambda module: module.temperature) == [1] * NODES
    assert trainer.strategy.map_average(lambda module: module.temperature) == 1
    assert trainer.callback_metrics["from_callback"] == 5
    assert_close(node_states(trainer), PlainGossip(Classifier(seed=4)).run().states)


def test_a_second_fit_goes_on_with_every_node():
    module = Classifier(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1))
    whole = node_states(gossip(module, strategy={"algorithm": "gut"}))
    module = Classifier(optimizer=module.make_optimizer)
    trainer = gossip(module, strategy={"algorithm": "gut"}, max_epochs=1)
    trainer.validate(module, val_loader(), verbose=False)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, train_loader())
    assert_close(node_states(trainer), whole, 0)


def test_the_strategy_has_a_name_and_survives_pickling():
    assert isinstance(L.Trainer(strategy="gossip", devices=1, **QUIET).strategy, GossipStrategy)
    trainer = gossip(Classifier())
    assert_close(pickle.loads(pickle.dumps(trainer.strategy)).node_state_dict(2), node_states(trainer)[2], 0)


LAUNCH = """
import sys, torch
from plain_gossip import *
if __name__ == "__main__":
    module = Classifier()
    trainer = gossip(module, devices=2, strategy={"start_method": sys.argv[1]})
    plain = PlainGossip(Classifier()).run()
    assert_close(node_states(trainer), plain.states)
    assert_close(module.state_dict(), plain.average)
    if sys.argv[1] != "spawn":
        worst = trainer.test(module, val_loader(), verbose=False)[0]["test_loss_max"]
        assert abs(worst - max(map(loss_of, plain.states))) < 1e-10
    print("matched")
"""


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.slow
def test_spawn_and_notebook_launches(method, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(sys.modules["plain_gossip"].__file__).parent))
    Path("launch.py").write_text(LAUNCH)
    result = subprocess.run([sys.executable, "launch.py", method], capture_output=True, text=True)
    assert "matched" in result.stdout, result.stderr


def test_a_run_that_collapses_is_warned_of():
    class Collapsing(Classifier):
        def validation_step(self, batch, batch_idx):
            self.log("val/acc", [0.8, 0.1][self.current_epoch])

    with pytest.warns(UserWarning, match="collapsed: the nodes' accuracy fell from 80.0% to 10.0%"):
        gossip(Collapsing(), val=val_loader())
