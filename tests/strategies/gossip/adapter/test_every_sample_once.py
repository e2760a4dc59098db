"""What callbacks, logged totals and predictions cover, against plain Lightning on the same samples."""

from collections import namedtuple
from dataclasses import dataclass

import lightning as L
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import BasePredictionWriter, LambdaCallback
from plain_gossip import Shards, trainer_for
from ranks import run_ranks
from torch import nn
from torch.utils.data import DataLoader, default_collate

from litflock.strategies import shared
from litflock.strategies.gossip.adapter.joined_batches import NotJoinable, join

RULES = pytest.mark.parametrize("rule", [{"algorithm": None, "graph": None}, {}], ids=["shared", "dsgd"])


def numbered(*sizes):
    """Sites whose samples are their own numbers."""
    return DataLoader(Shards([list(each) for each in torch.arange(float(sum(sizes))).split(sizes)]), 4)


class Echo(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = nn.Linear(1, 1), shared([])

    def training_step(self, batch, batch_idx):
        self.seen += batch.tolist()
        self.count(batch)
        return {"loss": self.net(batch[:, None] / 100).square().mean(), "numbers": batch}

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.count(batch)
        return {"numbers": batch}

    def predict_step(self, batch, batch_idx):
        return batch

    def count(self, batch):
        for name, value in {"sum": float(len(batch)), "max": batch.max(), "min": batch.min()}.items():
            self.log(name, value, reduce_fx=name, on_step=False, on_epoch=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Collector(L.Callback):
    def __init__(self):
        self.calls, self.batches, self.outputs = 0, [], []

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.calls += 1
        self.batches += batch.tolist()
        self.outputs += outputs["numbers"].tolist()

    on_test_batch_end = on_train_batch_end


@RULES
def test_a_callback_collects_each_sample_once_in_one_call_a_step(rule):
    module, collector = Echo(), Collector()
    trainer = trainer_for(strategy={"nodes": 3, **rule}, callbacks=[collector], max_epochs=1)
    trainer.fit(module, numbered(8, 8, 8))
    assert collector.calls == 2 and collector.outputs == collector.batches
    assert sorted(collector.batches) == list(range(24))
    for loader in numbered(4, 12, 8), DataLoader(torch.arange(24.0), 4):
        collector.__init__()
        trainer.test(module, loader, verbose=False)
        assert collector.outputs == collector.batches == list(range(24))


def test_what_cannot_be_joined_comes_node_by_node_and_only_to_a_hook_that_reads_it():
    class Counting(Echo):
        def training_step(self, batch, batch_idx):
            return {**super().training_step(batch, batch_idx), "count": len(batch)}

    counts, steps = [], []
    reader = LambdaCallback(on_train_batch_end=lambda trainer, module, outputs, *_: counts.append(outputs["count"]))
    stepper = LambdaCallback(on_train_batch_end=lambda trainer, *_: steps.append(trainer.global_step))
    trainer_for(strategy={"nodes": 3}, callbacks=[reader, stepper], max_epochs=1).fit(Counting(), numbered(8, 8, 8))
    assert sum(counts) == 24 and steps == [1, 2]


@RULES
def test_an_edit_that_only_a_later_site_needs_is_made_in_training_and_in_evaluation(rule):
    def clean(trainer, module, batch, batch_idx):
        batch[batch == 17] = 0

    module, cleaner = Echo(), LambdaCallback(on_train_batch_start=clean, on_test_batch_start=clean)
    trainer = trainer_for(strategy={"nodes": 3, **rule}, callbacks=[cleaner], max_epochs=1)
    trainer.fit(module, numbered(8, 8, 8))
    assert sorted(module.seen) == [0, *range(17), *range(18, 24)]
    trainer.test(module, numbered(8, 8, 8), verbose=False)
    assert trainer.strategy.node_metrics["min"] == [0, 8, 0]


def totals(devices, rule):
    module, found = Echo(), []
    trainer = trainer_for(devices, strategy={"nodes": 3, **rule}, max_epochs=1)
    trainer.fit(module, numbered(8, 8, 8))
    found.append({key: trainer.callback_metrics[key].item() for key in ("sum", "max", "min")})
    results = trainer.test(module, [numbered(4, 12, 8), DataLoader(torch.arange(24.0), 4)], verbose=False)
    for index, each in enumerate(results):
        found.append({key: each[f"{key}/dataloader_idx_{index}"] for key in ("sum", "max", "min")})
    return found


@RULES
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sums_and_extremes_are_those_of_all_the_data(rule, devices):
    for found in run_ranks(totals, 2, 2, rule) if devices == 2 else [totals(1, rule)]:
        assert found == [{"sum": 24, "max": 23, "min": 0}] * 3


def train_until_a_marker(devices):
    class Ending(Echo):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if 32 in batch else None

    module, trainer = Ending(), trainer_for(devices, strategy={"nodes": 3}, max_epochs=2)
    trainer.fit(module, numbered(12, 12, 12))
    return trainer.global_step, 32 in module.seen


def predictions_by_rank(devices):
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
            written.append((torch.cat(predictions).tolist(), [index for each in batch_indices[0] for index in each]))

    written, trainer = [], trainer_for(devices, callbacks=[Writer("epoch")])
    for own in 0, trainer.global_rank:
        trainer.predict(Echo(), DataLoader(torch.arange(11) + 100 * own, 4), return_predictions=False)
    return written


def test_one_node_can_end_the_epoch_for_all():
    assert train_until_a_marker(1) == (4, False)


@pytest.mark.slow
def test_processes_end_the_epoch_together():
    assert run_ranks(train_until_a_marker, 2, 2) == [(4, False)] * 2


@pytest.mark.slow
def test_processes_share_out_a_common_set_to_predict_and_keep_their_own_whole():
    (first, first_own), (second, second_own) = run_ranks(predictions_by_rank, 2, 2)
    assert first[0] == first[1] and second[0] == second[1] and sorted(first[0] + second[0]) == list(range(11))
    assert (first_own[0], second_own[0]) == (list(range(11)), list(range(100, 111)))


Pair = namedtuple("Pair", "first second")


@dataclass
class Box:
    content: torch.Tensor


SAMPLES = [
    lambda i: (torch.full([2], i), i),
    lambda i: {"image": torch.full([3, 2], i), "name": str(i), "more": {"weight": i / 2}},
    lambda i: Pair(torch.tensor(i), [torch.tensor(i), torch.tensor(-i)]),
]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(SAMPLES), st.lists(st.integers(1, 4), min_size=2, max_size=4))
def test_joined_batches_are_the_batch_of_all_their_samples(sample, sizes):
    parts = [default_collate([sample(i) for i in each.tolist()]) for each in torch.arange(sum(sizes)).split(sizes)]
    assert repr(join(parts, sizes)) == repr(default_collate([sample(i) for i in range(sum(sizes))]))


def test_lists_of_images_and_dataclasses_are_joined_and_other_lengths_are_not():
    images = [torch.zeros(3, 5, 5), torch.zeros(3, 4, 4)]
    assert [each.shape for each in join([images, images], [2, 2])] == [(3, 5, 5), (3, 4, 4)] * 2
    assert join([Box(torch.zeros(2)), Box(torch.ones(1))], [2, 1]).content.tolist() == [0, 0, 1]
    for parts in [torch.zeros(2, 5), torch.zeros(2, 6)], [torch.zeros(7, 2), torch.zeros(7, 2)]:
        with pytest.raises(NotJoinable):
            join(parts, [2, 2])
