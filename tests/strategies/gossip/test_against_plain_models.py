from functools import partial

import pytest
import torch
from plain_gossip import (
    NODES,
    Classifier,
    PlainGossip,
    Transformer,
    assert_close,
    cnn,
    gossip,
    images,
    loss_of,
    mlp,
    node_states,
    sgd,
    tokens,
    train_loader,
    val_loader,
)
from ranks import run_ranks
from torch.utils.data import DataLoader

# Attention's key bias has a gradient of pure rounding noise, which the default eps would scale up.
ADAMW = partial(torch.optim.AdamW, lr=0.01, eps=1e-4)
CASES = [(cnn, sgd, images, True), (cnn, sgd, images, False), (Transformer, ADAMW, tokens, "auto")]


def train_all_cases(devices):
    results = []
    for network, optimizer, data, fuse in CASES:
        module = Classifier(network, optimizer)
        options = {"devices": devices, "strategy": {"fuse": fuse}, "log_every_n_steps": 1}
        trainer = gossip(module, train_loader(data), val_loader(data), **options)
        logged = {name: value.item() for name, value in trainer.callback_metrics.items()}
        results.append((node_states(trainer), module.state_dict(), logged, trainer.strategy.node_metrics))
    return results


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2, 3])
def test_nodes_and_logged_values_match_separate_plain_models(devices):
    ranks = [train_all_cases(1)] if devices == 1 else run_ranks(train_all_cases, devices, devices)
    for case, (network, optimizer, data, _) in enumerate(CASES):
        plain = PlainGossip(Classifier(network, optimizer), train_loader(data)).run()
        losses = torch.tensor([logged["loss"] for logged in plain.logged], dtype=torch.float64)
        val = [loss_of(state, val_loader(data), network) for state in plain.states]
        expected = {
            "loss_step": losses[:, -1].mean().item(),
            "loss_epoch": losses[:, 3:].mean().item(),
            "loss_epoch_max": losses[:, 3:].mean(1).max().item(),
            "val_loss": sum(val) / NODES,
            "val_loss_min": min(val),
            "val_loss_max": max(val),
            "val_loss_consensus": loss_of(plain.average, val_loader(data), network),
        }
        for states, average, logged, node_metrics in (results[case] for results in ranks):
            assert_close(states, plain.states)
            assert_close(average, plain.average)
            assert {name: logged[name] for name in expected} == pytest.approx(expected, abs=1e-10)
            assert node_metrics["val_loss"] == pytest.approx(val, abs=1e-10)


def test_consensus_distance_bytes_and_final_rounds():
    module = Classifier()
    trainer = gossip(module, strategy={"final_rounds": 4})
    plain = PlainGossip(Classifier()).run()
    rows = torch.stack([torch.nn.utils.parameters_to_vector(model.parameters()) for model in plain.models]).detach()
    distance = (rows - rows.mean(0)).norm(dim=1).mean()
    assert_close(trainer.callback_metrics["gossip/consensus_distance"], distance)
    model_bytes = rows.shape[1] * 8
    assert trainer.callback_metrics["gossip/bytes_sent"] == 6 * 2 * model_bytes
    assert trainer.strategy.bytes_sent == [6 * 2 * model_bytes] * NODES
    assert trainer.strategy.bytes_sent_final == [4 * 2 * model_bytes] * NODES
    for _ in range(4):
        plain.mix()
    assert_close(node_states(trainer), plain.states)


def train_unseeded():
    torch.seed()
    module = Classifier(optimizer=partial(torch.optim.SGD, lr=0.0), seed=None)
    first = module.model[0].weight.detach().clone()
    trainer = gossip(module, DataLoader(images(40, 0), 4, shuffle=True), devices=2, strategy={"seed": None})
    return first, [state["model.0.weight"] for state in node_states(trainer)]


def test_an_unseeded_script_starts_every_node_from_rank_zero():
    (first, nodes), (other, _) = run_ranks(train_unseeded, 2)
    assert not torch.equal(first, other)
    assert_close(nodes, [first] * NODES, 1e-15)


def count_collectives():
    calls, marks = [], []
    for name in ("all_reduce", "broadcast", "barrier", "all_gather", "all_gather_object", "broadcast_object_list"):
        real = getattr(torch.distributed, name)
        setattr(torch.distributed, name, lambda *a, real=real, **k: (calls.append(1), real(*a, **k))[1])

    class Marking(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            marks.append(len(calls))

    gossip(Marking(), DataLoader(images(200, 0), 4), devices=2, max_epochs=1)
    return marks


def test_a_training_step_makes_no_collective_call():
    for marks in run_ranks(count_collectives, 2):
        assert len(marks) >= 20
        assert marks[0] == marks[-1] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("fuse", [True, False])
def test_a_gpu_gives_the_cpus_result(fuse):

    trainer = gossip(Classifier(mlp), accelerator="cuda", strategy={"fuse": fuse})
    assert_close(node_states(trainer), PlainGossip(Classifier(mlp)).run().states, 1e-9)
