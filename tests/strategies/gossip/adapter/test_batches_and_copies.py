"""The batch that hooks are given, and copies of the module that are made during a run."""

import copy
import io
import sys

import lightning as L
import pytest
import torch
from module_patterns import Meter
from plain_gossip import (
    NODES,
    Classifier,
    Shards,
    assert_close,
    gossip,
    images,
    loss_of,
    mlp,
    node_states,
    train_loader,
    val_loader,
)
from ranks import run_ranks
from separate_runs import separate_runs
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from litflock.common.batches import NodeBatches


def test_a_callback_gets_a_dict_and_can_replace_its_entries():
    class Doubling(L.Callback):
        def __init__(self):
            self.sums = []

        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            self.sums.append(batch[0].sum().item())
            batch.update({0: 2 * batch[0]})

        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            assert type(batch) is dict and batch[0][:4].sum().item() == 2 * self.sums[-1]

    def make():
        return Classifier(mlp)

    train = DataLoader(Shards([[dict(enumerate(each)) for each in images(8, node)] for node in range(NODES)]), 4)
    plain, callback = separate_runs(make, train, make_callbacks=lambda: [Doubling()]), Doubling()
    trainer = gossip(make(), train, callbacks=[callback], strategy={"algorithm": "dsgd"})
    assert_close(node_states(trainer), [each.lightning_module.state_dict() for each in plain])
    assert callback.sums == plain[0].callbacks[1].sums


def train_with_noise(devices):
    def add_noise(trainer, module, batch, batch_idx):
        batch[0].numpy()[:] += torch.randn_like(batch[0]).numpy()

    noise = L.pytorch.callbacks.LambdaCallback(on_train_batch_start=add_noise)
    return node_states(gossip(Classifier(mlp), callbacks=[noise], devices=devices))


def test_random_edits_do_not_depend_on_the_processes():
    alone = train_with_noise(1)
    assert_close(run_ranks(train_with_noise, 2, 2)[0], alone)
    assert not torch.equal(alone[0]["model.1.bias"], node_states(gossip(Classifier(mlp)))[0]["model.1.bias"])


def test_a_callback_that_only_reads_runs_once_and_can_ask_for_all_batches():
    class Reader(L.Callback):
        def __init__(self, read):
            self.read, self.seen = read, []

        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            self.seen.append(self.read(batch))

    first, asking = Reader(type), Reader(type)
    asking.takes_all_batches = True
    gossip(Classifier(mlp), callbacks=[first, asking], max_epochs=1)
    assert (first.seen, asking.seen) == ([list] * 3, [NodeBatches] * 3)


def test_a_hook_that_edits_the_validation_batch_does_so_once_for_each_node():
    class Scaling(Classifier):
        def on_validation_batch_start(self, batch, batch_idx):
            batch[0].mul_(self.trainer.strategy.current_node % 2 + 1)

    trainer, expected = gossip(Scaling(mlp), val=val_loader(), max_epochs=1), []
    for node, state in enumerate(node_states(trainer)):
        loader = val_loader()
        loader.dataset.tensors[0].mul_(node % 2 + 1)
        expected.append(loss_of(state, loader, mlp))
    assert trainer.strategy.node_metrics["val_loss"] == pytest.approx(expected)


class Keeping(Classifier):
    def __init__(self):
        super().__init__()
        self.metric, self.meter = MeanMetric(), Meter()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.meter.add(batch[1].sum())


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


def test_a_copy_made_during_fit_is_a_plain_module_with_one_nodes_state(monkeypatch):
    monkeypatch.setitem(sys.modules, Keeping.__module__, type("Home", (), {"Keeping": Keeping}))
    fresh, copies = Keeping(), []

    def keep(module):
        pickled = saved(module)
        assert len(pickled) < 1.1 * len(saved(fresh)) and b"litflock" not in pickled
        assert len(saved(module.state_dict())) < 1.1 * len(saved(fresh.state_dict()))
        state = {name: value.clone() for name, value in module.state_dict().items()}
        loaded = torch.load(io.BytesIO(pickled), weights_only=False)
        copies.extend((each, state, module.meter.total) for each in (copy.deepcopy(module), loaded))

    def on_train_epoch_end(trainer, module):
        keep(module)
        trainer.strategy.map_nodes(keep)

    gossip(Keeping(), callbacks=[L.pytorch.callbacks.LambdaCallback(on_train_epoch_end=on_train_epoch_end)])
    assert len(copies) == 2 * 2 * (1 + NODES)
    for twin, state, total in copies:
        assert_close(twin.state_dict(), state, 0)
        assert twin.meter.total == total
        assert not [key for key in vars(twin).keys() - vars(fresh).keys() if callable(getattr(twin, key))]
        assert twin.metric.distributed_available_fn is fresh.metric.distributed_available_fn
        for tensor in (*twin.parameters(), *twin.buffers()):
            assert not vars(tensor) and tensor.untyped_storage().nbytes() == tensor.nbytes
    gossip(copies[-1][0], train_loader(), max_epochs=1)
