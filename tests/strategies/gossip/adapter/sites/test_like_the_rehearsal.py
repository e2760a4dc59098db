"""Sites with their own folders, loaders and first weights come to the result of a rehearsal in one process."""

from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from plain_gossip import QUIET, Classifier, assert_close, cnn, images, mlp
from real_sites import NAMES, run_sites, site_trainer
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, DataLoader
from torchmetrics.classification import MulticlassF1Score

from litflock.datamodules import NodeDataModule
from litflock.lit_models.networks import build_network
from litflock.strategies import GossipStrategy

pytestmark = pytest.mark.slow
SIZES, HELD_OUT, BATCH = (12, 22, 7), (5, 3, 9), 4
STAR = [(0, 2), (1, 2)]


def resnet():
    return build_network("resnet8", 3, in_channels=1)


def adam(parameters):
    return torch.optim.Adam(parameters, 0.01)


CASES = {
    "a BatchNorm ResNet": (resnet, {}),
    "dropout": (cnn, {}),
    "fedavg": (cnn, {"algorithm": "fedavg", "local_steps": 3}),
    "diloco": (mlp, {"algorithm": "diloco", "local_steps": 3}),
    "dsgd": (mlp, {"algorithm": "dsgd", "final_rounds": 2}),
    "one hop a step": (mlp, {"algorithm": "auto:hops=1"}),
    "a rule that needs all sites": (mlp, {"algorithm": "gradient-tracking"}),
}


def each_case(me):
    states = {}
    for name, (network, strategy) in CASES.items():
        trainer, module = site_trainer(strategy, max_epochs=2), Classifier(network, seed=me)
        trainer.fit(module, DataLoader(images(SIZES[me], me), BATCH, shuffle=True))
        states[name] = module.state_dict()
    return states


def rehearsal(module, val=None, strategy=None, **options):
    data = NodeDataModule([images(size, site) for site, size in enumerate(SIZES)], val, batch_size=BATCH)
    strategy = GossipStrategy(**{"nodes": 3, "seed": 0, "fuse": False, **(strategy or {})})
    trainer = L.Trainer(strategy=strategy, **{**QUIET, "accelerator": "cpu", "devices": 1, "max_epochs": 2, **options})
    trainer.fit(module, data)
    return trainer


def test_three_sites_with_one_port_end_with_the_rehearsals_weights():
    by_site = run_sites(each_case, 3)
    for name, (network, strategy) in CASES.items():
        talks_to_neighbours = name in ("dsgd", "one hop a step", "a rule that needs all sites")
        faults = {} if name == "a rule that needs all sites" else {"on_failure": "continue"}
        options = {**strategy, **faults, **({"graph": STAR} if talks_to_neighbours else {})}
        rehearsal(module := Classifier(network), strategy=options)
        assert_close(by_site[0][name], module.state_dict())
        for states in by_site:
            torch.testing.assert_close(states[name], by_site[0][name], rtol=0, atol=0, msg=name)


class Scored(Classifier):
    def __init__(self, seed=0):
        super().__init__(mlp, adam, seed)
        self.f1 = MulticlassF1Score(3)

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.f1.update(self(batch[0]), batch[1])
        self.log("f1", self.f1)


def with_own_files(me):
    saver, stopper = ModelCheckpoint(monitor="val_loss"), EarlyStopping("val_loss", patience=2)
    options = {"logger": CSVLogger("logs"), "enable_checkpointing": True, "callbacks": [saver, stopper]}
    trainer, module = site_trainer(max_epochs=50, log_every_n_steps=2, **options), Scored(me)
    held_out = DataLoader(images(HELD_OUT[me], 10 + me), BATCH)
    trainer.fit(module, DataLoader(images(SIZES[me], me), BATCH, shuffle=True), held_out)
    scores = {name: float(value) for name, value in trainer.callback_metrics.items()}
    state, best = {k: v.clone() for k, v in module.state_dict().items()}, saver.best_model_path
    (tested,) = trainer.test(module, held_out, ckpt_path="best", verbose=False)
    predicted = trainer.predict(module, held_out)
    return trainer.is_global_zero, trainer.current_epoch, scores, state, best, tested, torch.cat(predicted)


def test_each_site_has_its_own_files_and_all_have_one_score():
    by_site, held_out = run_sites(with_own_files, 3), [images(size, 10 + me) for me, size in enumerate(HELD_OUT)]
    x, y = next(iter(DataLoader(ConcatDataset(held_out), 100)))
    for me, (is_first, epochs, scores, state, best, tested, predicted) in enumerate(by_site):
        assert is_first and epochs == by_site[0][1] < 50
        (plain := Scored()).load_state_dict(state)
        assert scores["val_loss"] == pytest.approx(F.cross_entropy(plain(x), y).item())
        assert scores["f1"] == pytest.approx(MulticlassF1Score(3)(plain(x), y).item())
        own_x, own_y = held_out[me].tensors
        assert scores["val_loss_local"] == pytest.approx(F.cross_entropy(plain(own_x), own_y).item())
        weighted = sum(each[2]["loss_epoch_local"] * size for each, size in zip(by_site, SIZES, strict=True))
        assert scores["loss_epoch"] == pytest.approx(weighted / sum(SIZES))
        assert scores["sites/present"] == 3 and scores["sites/unequal_checksums"] == 0

        assert best == by_site[0][4]
        plain.load_state_dict(torch.load(Path(NAMES[me], best), weights_only=True)["state_dict"])
        assert tested["test_loss"] == pytest.approx(F.cross_entropy(plain(x), y).item())
        torch.testing.assert_close(predicted, plain(own_x))
        header = Path(NAMES[me], "logs/lightning_logs/version_0/metrics.csv").read_text().partition("\n")[0]
        assert {"sites/present/oslo", "sites/bytes_sent", "sites/link_seconds", "f1_local"} <= {*header.split(",")}
