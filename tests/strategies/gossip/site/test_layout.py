"""The layout says what is exchanged, and can change between two steps."""

import copy
from functools import partial

import pytest
import torch
from plain_gossip import (
    NODES,
    Classifier,
    PlainGossip,
    assert_close,
    average_of,
    gossip,
    mlp,
    node_states,
    train_loader,
)
from ranks import run_ranks
from torch import nn

from litflock.strategies.gossip.site.layout import Layout
from litflock.strategies.gossip.site.tensors import NodeTensors


def test_each_tensor_has_one_role_and_the_exchanged_ones_lie_end_to_end():
    network = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(2, 3))
    network[2].weight = network[0].weight
    network.register_buffer("bank", torch.zeros(1), persistent=False)
    layout = Layout({"": network}, [network[2].bias, network[2].weight])
    assert list(layout.exchanged) == ["0.weight", "2.bias"] and list(layout.starts.values()) == [0, 6]
    assert list(layout.frozen) == ["0.bias", "1.weight", "1.bias"] and layout.personal == {"bank"}
    assert layout.aliases["2.weight"] == "0.weight"


def test_every_slot_keeps_its_values_through_any_change_of_layout():
    torch.manual_seed(0)
    roots = {"": mlp()}
    parameters = list(roots[""].parameters())
    tensors = NodeTensors(Layout(roots, parameters[:1]), 3)
    tensors.attach()
    for _ in range(12):
        tensors.x.normal_()
        before = copy.deepcopy({name: stack.clone() for name, stack in tensors.stacks.items()})
        trained = [parameters[index] for index in torch.randperm(4)[: torch.randint(1, 5, ())]]
        tensors.change_layout(Layout(roots, trained))
        assert tensors.x.shape == (3, sum(each.numel() for each in trained))
        for slot in range(4):
            tensors.show(slot)
            assert_close(dict(roots[""].state_dict()), {name: stack[slot] for name, stack in before.items()}, 0)


class Unfreezing(Classifier):
    def __init__(self, optimizer=torch.optim.Adam):
        super().__init__(mlp, optimizer)
        self.model[1].requires_grad_(False)

    def on_train_epoch_start(self):
        self.model[1].requires_grad_(self.current_epoch >= 1)


def unfrozen(devices, nodes=NODES, optimizer=torch.optim.Adam):
    return node_states(
        gossip(Unfreezing(optimizer), train_loader(nodes=nodes), devices=devices, strategy={"nodes": nodes})
    )


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.Adagrad, partial(torch.optim.SGD, lr=0.1)])
def test_an_unfrozen_layer_is_trained_and_exchanged_from_the_average_on(optimizer):
    plain = PlainGossip(Unfreezing(optimizer)).run(1)
    average = average_of(plain.states)
    for model in plain.models:
        model.load_state_dict(average)
        model.requires_grad_(True)
    assert_close(unfrozen(1, optimizer=optimizer), plain.run(1).states)


def test_real_sites_unfreeze_alike():
    assert_close(run_ranks(unfrozen, 3, 3, 3)[2], unfrozen(1, 3))


@pytest.mark.parametrize("rule", ["dsgd", "auto"])
def test_a_resume_after_the_change_is_exact(rule):
    fit = partial(gossip, strategy={"algorithm": rule})
    fit(Unfreezing(), max_epochs=2).save_checkpoint("last.ckpt")
    resumed, unbroken = (fit(Unfreezing(), max_epochs=3, ckpt_path=path) for path in ("last.ckpt", None))
    assert_close(node_states(resumed), node_states(unbroken), 0)
    assert not torch.equal(resumed.lightning_module.model[1].weight, Unfreezing().model[1].weight)


def test_a_group_that_a_hook_adds_for_each_node_is_added_once_and_comes_back_in_a_resume():
    class Adding(Unfreezing):
        def configure_optimizers(self):
            return torch.optim.Adam(self.model[3].parameters())

        def on_train_epoch_start(self):
            super().on_train_epoch_start()
            if self.current_epoch == 1:
                self.trainer.optimizers[0].add_param_group({"params": self.model[1].parameters()})

    (trainer := gossip(Adding())).save_checkpoint("last.ckpt")
    assert_close(node_states(trainer), unfrozen(1))
    resumed, unbroken = (gossip(Adding(), max_epochs=3, ckpt_path=path) for path in ("last.ckpt", None))
    assert_close(node_states(resumed), node_states(unbroken), 0)


@pytest.mark.parametrize("rule", ["dsgd", "auto:hops=1"])
def test_a_layer_that_is_frozen_in_mid_run_stops_at_the_average_and_is_no_longer_sent(rule):
    class Freezing(Classifier):
        def on_train_epoch_start(self):
            self.model[1].requires_grad_(self.current_epoch == 0)

    short, long = (gossip(Freezing(mlp, torch.optim.AdamW), max_epochs=n, strategy={"algorithm": rule}) for n in (1, 2))
    for state in node_states(long):
        assert_close(state["model.1.weight"], short.lightning_module.model[1].weight.data, 0)
    assert sum(long.strategy.bytes_sent) < 1.2 * sum(short.strategy.bytes_sent)
