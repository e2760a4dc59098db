"""The average model is scored on all sites, though each host reads only its own."""

import pytest
import torch
from own_hosts import Stream, records, run_hosts, sites, trainer_at
from plain_gossip import Classifier, mlp
from sklearn.metrics import f1_score, roc_auc_score
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAUROC, MulticlassF1Score

from litflock.datamodules import NodeDataModule

SIZES = [9, 22]


class Scored(Classifier):
    def __init__(self):
        super().__init__(mlp)
        self.f1, self.f1_by_hand, self.area = MulticlassF1Score(3), MulticlassF1Score(3), BinaryAUROC()
        self.labels = []

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        logits, labels = self(batch[0]), batch[1]
        self.labels += labels.tolist()
        self.f1_by_hand.update(logits, labels)
        self.f1.update(logits, labels)
        self.area.update(logits.softmax(1)[:, 2], labels == 2)
        self.log_dict({"f1": self.f1, "area": self.area})
        self.log("count", float(len(labels)), reduce_fx="sum")
        self.log("largest", batch[0].max(), reduce_fx="max")

    def on_validation_epoch_end(self):
        self.log_dict({"f1_by_hand": self.f1_by_hand.compute(), "label": sum(self.labels) / len(self.labels)})
        self.f1_by_hand.reset()
        self.labels.clear()


def score_each_way(me):
    own, pooled = records(me, SIZES[me]), NodeDataModule(sites(None, SIZES), sites(None, SIZES)).val.datasets
    ways = {
        "by site": NodeDataModule(sites(me, SIZES), sites(me, SIZES), batch_size=4).val_dataloader(),
        "own set": DataLoader(own, 4),
        "own stream": DataLoader(Stream(own), 4),
        "common set": DataLoader(pooled[0] + pooled[1], 4),
    }
    results = {}
    for way, loader in ways.items():
        trainer, module = trainer_at(me), Scored()
        trainer.fit(module, NodeDataModule(sites(me, [8, 16]), batch_size=4).train_dataloader(), loader)
        results[way] = {name: float(value) for name, value in trainer.callback_metrics.items() if "step" not in name}
    return results, module.state_dict(), trainer.strategy.node_state_dict(1)


def expected_of(state, *parts):
    module = Scored()
    module.load_state_dict(state)
    x, y = (torch.cat(columns) for columns in zip(*(part.tensors for part in parts), strict=True))
    logits = module(x).detach()
    f1, area = f1_score(y, logits.argmax(1), average="macro"), roc_auc_score(y == 2, logits.softmax(1)[:, 2])
    plain = {"val_loss": F.cross_entropy(logits, y).item(), "label": y.double().mean().item(), "count": len(y)}
    return {**plain, "largest": x.max().item(), "f1": f1, "f1_by_hand": f1, "area": area}


def test_the_consensus_covers_every_sample_once_however_the_sites_pass_their_data():
    (results, average, second_node), (at_second_host, *_) = run_hosts(score_each_way)
    assert results == at_second_host
    parts = sites(None, SIZES)
    pooled = expected_of(average, *parts)
    # A metric that lists predictions cannot be pooled.
    area_by_site = sum(expected_of(average, part)["area"] * len(part) for part in parts) / sum(SIZES)
    for way, logged in results.items():
        is_common = way == "common set"
        expected = pooled if is_common else {**pooled, "area": area_by_site}
        assert {name: logged[f"{name}_consensus"] for name in expected} == pytest.approx(expected, abs=1e-6), way
        own_loss = expected_of(second_node, *parts[not is_common :])["val_loss"]
        assert pytest.approx(own_loss) in (logged["val_loss_min"], logged["val_loss_max"]), way
