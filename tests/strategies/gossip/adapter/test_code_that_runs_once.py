"""Callbacks see the average model, and what its validation writes is the model's."""

import copy

import lightning as L
import pytest
import torch
from drawn_modules import Drawn
from joined_batches import BATCH, fit_shared, skewed_sites
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from plain_gossip import Classifier, Shards, assert_close, average_of, gossip, loss_of, mlp, node_states, val_loader
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

RULES = [{}, {"algorithm": "dsgd", "graph": "ring"}, {"algorithm": "fedavg", "local_steps": 2}]


class KeepBest(L.Callback):
    best = float("inf")

    def on_validation_end(self, trainer, pl_module):
        if (score := trainer.callback_metrics.get("val_loss_consensus", self.best)) < self.best:
            self.best, self.weights = score, copy.deepcopy(pl_module.state_dict())

    def on_train_end(self, trainer, pl_module):
        pl_module.load_state_dict(self.weights)


@pytest.mark.parametrize("rule", RULES)
def test_the_weights_that_a_callback_keeps_are_those_that_were_scored(rule):
    module, keeper = Classifier(), KeepBest()
    fit_shared(module, val=val_loader(), callbacks=[keeper], strategy=rule, max_epochs=3)
    assert loss_of(module.state_dict()) == pytest.approx(keeper.best.item(), abs=1e-12)


def test_a_callback_sees_the_average_after_each_batch():
    def compare(trainer, module, *_):
        seen = copy.deepcopy(module.state_dict())
        assert_close(dict(seen), average_of(nodes := node_states(trainer)))
        distances.append((seen["model.1.bias"] - nodes[0]["model.1.bias"]).norm())

    distances, hooks = [], dict.fromkeys(["on_train_batch_end", "on_train_epoch_end"], compare)
    watched = gossip(Classifier(mlp), callbacks=[LambdaCallback(**hooks)])
    assert len(distances) == 8 and min(distances) > 1e-4
    assert_close(node_states(watched), node_states(gossip(Classifier(mlp))), 0)


@pytest.mark.parametrize("rule", RULES)
def test_a_threshold_from_validation_is_that_of_the_model_on_all_data(rule):
    class Detector(Drawn):
        def on_train_epoch_end(self):
            self.highest = self.highest

        def on_validation_epoch_end(self):
            super().on_validation_epoch_end()
            self.highest = 1 + max(self.scores).item()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["highest"] = self.highest

    sites, module, saver, seen = skewed_sites(), Detector("threshold"), ModelCheckpoint("."), []
    reader = LambdaCallback(on_train_epoch_end=lambda trainer, module: seen.append(module.highest))
    val = DataLoader(Shards(sites), BATCH)
    trainer = fit_shared(module, val=val, callbacks=[saver, reader], enable_checkpointing=True, strategy=rule)
    expected = 1 + module(torch.cat([site.tensors[0] for site in sites])).abs().max().item()
    stored = torch.load(saver.best_model_path, weights_only=True)
    found = [module.threshold, module.highest, seen[-1], stored["state_dict"]["threshold"], stored["highest"]]
    found += [state["threshold"] for state in node_states(trainer)]
    assert list(map(float, found)) == pytest.approx([expected] * len(found), abs=1e-12)


@pytest.mark.parametrize("rule", RULES[:2])
def test_a_callback_reads_and_clears_what_the_steps_have_gathered_in_the_module(rule):
    class Gathering(Classifier):
        def __init__(self):
            super().__init__(mlp)
            self.labels, self.trained = [], MeanMetric()

        def training_step(self, batch, batch_idx):
            self.trained.update(self.current_epoch + 1)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.labels += batch[1].tolist()

    def after_validation(trainer, module):
        seen.append(len(module.labels))
        module.labels.clear()

    def after_training(trainer, module):
        seen.append(module.trained.compute().item())
        module.trained.reset()

    seen, callback = [], LambdaCallback(on_validation_epoch_end=after_validation, on_train_epoch_end=after_training)
    val = DataLoader(Shards(skewed_sites()), BATCH)
    trainer = fit_shared(Gathering(), val=val, callbacks=[callback], num_sanity_val_steps=0, strategy=rule)
    assert seen == [36, 1, 36, 2] and trainer.strategy.map_nodes(lambda module: module.labels) == [[]] * 4
