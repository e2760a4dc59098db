"""Rounds in which only a sample of the nodes trains, against a server and clients written out plainly."""

import copy
from collections import Counter

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from plain_gossip import BATCH, SEED, Classifier, Shards, assert_close, gossip, images, node_states, val_loader
from ranks import run_ranks
from torch import nn
from torch.utils.data import DataLoader

from litflock.common.errors import UsageError
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.presence import Sample
from litflock.strategies.gossip.site.streams import node_seed

CLIENTS, ROUND, STEPS = 6, 2, 9
SAMPLE = Sample(
    Channel.alone(CLIENTS, torch.device("cpu")), 2, ROUND, lambda index: node_seed(SEED, -1, "participants", index)
)
SITES = [images(BATCH * (3 if node % 2 else 1), node) for node in range(CLIENTS)]


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))


class Counting(Classifier):
    steps = 0

    def training_step(self, batch, batch_idx):
        self.steps += 1
        return super().training_step(batch, batch_idx)


def federated(devices=1, rule="fedavg", fuse="auto", **options):
    strategy = {"nodes": CLIENTS, "algorithm": rule, "participation": 1 / 3, "local_steps": ROUND, "fuse": fuse}
    module, options = Counting(network), {"max_epochs": 3, **options}
    trainer = gossip(
        module, DataLoader(Shards(SITES), BATCH), val_loader(), devices=devices, strategy=strategy, **options
    )
    return floats(module.state_dict()), trainer.strategy.bytes_sent, trainer.strategy.map_nodes(lambda m: m.steps)


def floats(state):
    return {name: value for name, value in state.items() if value.is_floating_point()}


def plain_fedavg():
    server = Classifier(network)
    for first in range(0, STEPS, ROUND):
        states, sizes = [], []
        for node in SAMPLE.at(first):
            client = copy.deepcopy(server)
            client.log, optimizer = lambda *_, **__: None, client.configure_optimizers()
            batches = list(DataLoader(SITES[node], BATCH))
            for step in range(first, min(first + ROUND, STEPS)):
                optimizer.zero_grad()
                client.training_step(batches[step % len(batches)], 0).backward()
                optimizer.step()
            states.append(floats(client.state_dict()))
            sizes.append(len(SITES[node]))
        mean = {
            key: sum(n * state[key] for n, state in zip(sizes, states, strict=True)) / sum(sizes) for key in states[0]
        }
        server.load_state_dict(mean, strict=False)
    return floats(server.state_dict())


@pytest.mark.parametrize("fuse", [False, True])
def test_only_the_sampled_clients_train_and_send(fuse):
    model, sent, steps = federated(fuse=fuse)
    assert_close(model, plain_fedavg())
    taken = Counter(node for step in range(STEPS) for node in SAMPLE.at(step))
    rounds = Counter(node for step in range(ROUND - 1, STEPS, ROUND) for node in SAMPLE.at(step))
    size = sum(each.nbytes for each in model.values())
    assert steps == [taken[node] for node in range(CLIENTS)]
    assert sent == [rounds[node] * size for node in range(CLIENTS)]


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["scaffold", "diloco"])
def test_processes_and_a_resume_in_mid_round_change_nothing(rule):
    assert any(len({node // 2 for node in SAMPLE.at(step)}) < 3 for step in range(STEPS)), "a process must sit idle"
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = federated(rule=rule)
    saving = {"enable_checkpointing": True, "callbacks": [saver]}
    assert_close(run_ranks(lambda n: federated(n, rule, **saving), 3, 3)[2], whole)
    for step in (4, 5):
        assert_close(federated(rule=rule, ckpt_path=f"step={step}.ckpt")[:2], whole[:2])
    assert_close(run_ranks(lambda n: federated(n, rule=rule, ckpt_path="step=7.ckpt"), 3, 3)[0][:2], whole[:2])


def test_clients_without_state_take_no_memory():
    held = set()

    def look(trainer, *_):
        store = trainer.strategy._run.nodes
        held.add(
            (len(store.tensors.x), any(state["rule_state"] or "optimizers" in state for state in store._away.values()))
        )

    strategy = {"nodes": 200, "algorithm": "fedavg", "participation": 0.01, "local_steps": 2}
    module, train = Classifier(network), DataLoader(Shards([SITES[1]] * 200), BATCH)
    trainer = gossip(module, train, strategy=strategy, callbacks=[LambdaCallback(on_train_batch_end=look)])
    assert held == {(2, False)}
    trainer.save_checkpoint("few.ckpt")
    assert sum("tensors" in node for node in torch.load("few.ckpt", weights_only=True)["gossip"]["nodes"]) == 2
    assert_close([floats(state) for state in node_states(trainer)], [floats(module.state_dict())] * 200)
    assert trainer.validate(module, val_loader(), verbose=False)[0]["val_loss"] > 0


def test_every_client_is_drawn_about_as_often():
    counts = Counter(node for step in range(0, 3000 * ROUND, ROUND) for node in SAMPLE.at(step))
    assert sum(counts.values()) == 6000 and all(900 < counts[node] < 1100 for node in range(CLIENTS))


@pytest.mark.parametrize(
    ("strategy", "message"),
    [({"participation": 0.5}, "needs every node"), ({"participation": 0}, "participation must be a number")],
)
def test_what_cannot_take_it_is_refused(strategy, message):
    with pytest.raises(UsageError, match=message):
        gossip(Classifier(), strategy=strategy)
