"""A stranger's step on the fused path: equal to the loop, or handed back to it with the reason."""

import copy
import logging
import random
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from plain_gossip import Classifier, PlainGossip, assert_close, cnn, gossip, mlp, node_states, sgd, val_loader
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from litflock.common.errors import UsageError
from litflock.lit_models import ImageClassifier
from litflock.strategies.gossip.execution.fx import FusedNetwork, operations, tracing


@pytest.fixture(autouse=True)
def groups_of_two(monkeypatch):
    """These networks are too small for fusing to pay, and too small to be split into groups."""
    monkeypatch.setattr(FusedNetwork, "group_size", lambda *_: 2)


def summed(self, x, y, index):
    return F.cross_entropy(self(x), y, reduction="sum") / 9


def weighted_with_l2(self, x, y, index):
    penalty = sum(p.square().sum() for p in self.parameters())
    return F.cross_entropy(self.model(x), y, weight=torch.tensor([1.0, 2, 3]).double()) + 0.01 * penalty


def late_mixup(self, x, y, index):
    share, order = np.random.beta(1, 1) if index else 1.0, torch.randperm(len(x))
    logits = self.forward(share * x + (1 - share) * x[order]).add_(torch.randn(3))
    return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[order])


def with_side_effects(self, x, y, index):
    self.seen = [*getattr(self, "seen", []), index]
    self.log("before", torch.tensor(1.0), on_epoch=True, reduce_fx="sum")
    return F.cross_entropy(self(x.mul_(0.5)), y) / len(self.seen)


def skipping(self, x, y, index):
    loss = F.cross_entropy(self(x), y)
    return None if x.sum() > 0 else loss


def late_second_call(self, x, y, index):
    return F.cross_entropy(self(x), y) + (self(-x).square().mean() if index == 1 else 0)


def late_eval_mode(self, x, y, index):
    self.model.train(index != 1)
    loss = F.cross_entropy(self(x), y)
    self.model.train()
    return loss


def input_gradient(self, x, y, index):
    return F.cross_entropy(self(x.requires_grad_()), y)


def edits_weights_first(self, x, y, index):
    self.model[0].weight.data.mul_(0.9)
    return F.cross_entropy(self(x), y)


def sets_a_layers_option(self, x, y, index):
    self.model[4].p = 0.1 if x.sum() > 0 else 0.5
    return F.cross_entropy(self(x), y)


def one_node_deviates(self, x, y, index):
    with torch.set_grad_enabled(index != 1 or bool(x.sum() > 0)):
        logits = self(x)
    return F.cross_entropy(logits, y) if logits.requires_grad else None


def chained_calls(self, x, y, index):
    return F.cross_entropy(self(x * self(x).mean()), y)


def gradient_penalty(self, x, y, index):
    loss = F.cross_entropy(self(x), y)
    gradients = torch.autograd.grad(loss, list(self.parameters()), create_graph=True)
    return loss + 0.1 * sum(each.square().sum() for each in gradients)


def swaps_a_weight(self, x, y, index):
    weight = self.model[5].bias
    kept, weight.data = weight.data, weight.data + torch.randn(3)
    loss = F.cross_entropy(self(x), y)
    weight.data = kept
    return loss


def with_a_copy_as_teacher(self, x, y, index):
    teacher = copy.deepcopy(self.model).requires_grad_(False)
    teacher[5].weight.mul_(2)
    return F.cross_entropy(self(x), teacher(x).softmax(1))


def calls_parts(self, x, y, index):
    return F.cross_entropy(self.model[3:](self.model[:3](x)), y)


def module_with(step):
    class Module(Classifier):
        def training_step(self, batch, batch_idx):
            return step(self, *batch, batch_idx)

    return Module()


@pytest.mark.parametrize(
    "step",
    [
        summed,
        weighted_with_l2,
        late_mixup,
        with_side_effects,
        skipping,
        late_second_call,
        edits_weights_first,
        with_a_copy_as_teacher,
    ],
)
def test_steps_that_fuse(step):
    trainer = gossip(module_with(step))
    assert trainer.strategy.fused
    assert_close(node_states(trainer), PlainGossip(module_with(step)).run().states)
    assert trainer.callback_metrics.get("before_epoch", 15) == 15, "three steps of five nodes"


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (one_node_deviates, "gradient or autocast mode"),
        (chained_calls, "needs a gradient"),
        (gradient_penalty, "differentiates"),
        (late_eval_mode, "mode"),
        (input_gradient, "needs a gradient"),
        (swaps_a_weight, "replaces"),
        (sets_a_layers_option, "attributes differ"),
        (calls_parts, "as a whole"),
    ],
)
def test_steps_that_fall_back_say_why(step, reason, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    with caplog.at_level(logging.INFO):
        trainer = gossip(module_with(step))
    assert not trainer.strategy.fused
    assert reason in caplog.text
    assert_close(node_states(trainer), PlainGossip(module_with(step)).run().states)
    with pytest.raises(UsageError, match=reason):
        gossip(module_with(step), strategy={"fuse": True})


def test_code_around_the_call_runs_once_a_node_and_on_its_own_random_numbers(capsys, tmp_path):
    def run(fuse):
        def step(self, x, y, index):
            node = self.trainer.strategy.current_node
            print(node, index, random.random())
            with (tmp_path / f"{fuse}-{node}").open("a") as file:
                file.write(f"{np.random.rand()}\n")
            logits = self(x)
            assert self.trainer.strategy.current_node == node
            print(node, index, random.random(), np.random.rand(), torch.rand(1).item())
            return F.cross_entropy(logits, y)

        assert gossip(module_with(step), strategy={"fuse": fuse}).strategy.fused == bool(fuse)
        return sorted(capsys.readouterr().out.splitlines()), [
            each.read_text() for each in sorted(tmp_path.glob(f"{fuse}-*"))
        ]

    lines, files = run("auto")
    assert (lines, files) == run(False)
    assert len(lines) == 2 * 6 * 5


def noisy_network(effect):
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.calls = cnn(), 0

        def forward(self, x):
            effect(self)
            return self.body(x)

    return Noisy


@pytest.mark.parametrize("wrap", [Classifier, lambda network: ImageClassifier(Classifier(network).model)])
@pytest.mark.parametrize("kind", ["print", "closure", "attribute", "file"])
def test_an_effect_inside_the_network_happens_once_a_node(wrap, kind, capsys, tmp_path):
    seen, path = [], str(tmp_path / "calls")

    def write(network):
        with Path(path).open("a") as file:
            file.write(".")

    effects = {
        "print": lambda network: print(end="."),
        "closure": lambda network: seen.append("."),
        "attribute": lambda network: setattr(network, "calls", network.calls + 1),
        "file": write,
    }
    trainer = gossip(wrap(noisy_network(effects[kind])))
    assert not trainer.strategy.fused
    counts = {
        "print": lambda: capsys.readouterr().out.count("."),
        "closure": lambda: len(seen),
        "attribute": lambda: sum(trainer.strategy.map_nodes(lambda module: next(module.children()).calls)),
        "file": lambda: len(Path(path).read_text()),
    }
    assert counts[kind]() == 6 * 5
    looped = gossip(wrap(noisy_network(effects[kind])), strategy={"fuse": False})
    assert_close(node_states(trainer), node_states(looped))


def test_a_block_around_the_call_is_never_entered_by_two_nodes():
    @contextmanager
    def alone():
        assert not inside
        inside.append(True)
        yield
        inside.pop()

    def step(self, x, y, index):
        with alone():
            return F.cross_entropy(self(x), y)

    inside = []
    assert not gossip(module_with(step)).strategy.fused


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_stays_in_force(reentrant):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, *rest = cnn()
            self.rest = nn.Sequential(*rest)

        def forward(self, x):
            return checkpoint(self.rest, self.first(x), use_reentrant=reentrant)

    trainer = gossip(Classifier(Network))
    assert not trainer.strategy.fused
    assert node_states(trainer)[3]["model.rest.0.num_batches_tracked"] == 2 * 6


@pytest.mark.parametrize("part", ["model", "layer", "in place"])
def test_a_compiled_network_loops(part):
    module = Classifier(mlp)
    if part == "model":
        module.model = torch.compile(module.model, backend="eager")
    elif part == "layer":
        module.model[1] = torch.compile(module.model[1], backend="eager")
    else:
        module.model.compile(backend="eager")
    with pytest.raises(UsageError, match="compiled"):
        gossip(module, strategy={"fuse": True})


def test_a_hook_on_a_parameters_gradient_stays_in_force():
    module = Classifier(mlp, partial(torch.optim.SGD, lr=0.1))
    before = module.model[1].weight.detach().clone()
    module.model[1].weight.register_hook(torch.zeros_like)
    gossip(module)
    assert_close(module.model[1].weight.detach(), before)


@pytest.mark.parametrize("wrap", [Classifier, lambda: ImageClassifier(Classifier().model)])
def test_a_bug_of_ours_is_not_taken_for_a_refusal(wrap, monkeypatch):
    monkeypatch.setitem(operations._KERNELS, "linear", lambda *args: {}["a bug"])
    with pytest.raises(KeyError, match="a bug"):
        gossip(wrap())


def test_a_bug_of_ours_under_the_users_forward_is_not_either(monkeypatch):
    monkeypatch.setattr(tracing, "layer_rule", lambda layer: {}["a bug"])
    with pytest.raises(KeyError, match="a bug"):
        gossip(Classifier())


def test_a_bad_batch_raises_the_networks_own_error_and_unwinds_the_waiting_steps():
    def step(self, x, y, index):
        try:
            return F.cross_entropy(self(x[..., :5] if index == 1 else x), y)
        finally:
            ended.append(index)

    ended = []
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes") as caught:
        gossip(module_with(step), strategy={"fuse": True})
    assert caught.value.__context__ is None
    assert ended.count(1) == 2


class OwnLayers(L.LightningModule):
    training_step, validation_step = Classifier.training_step, Classifier.validation_step

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.head = nn.Conv2d(1, 2, 3).double(), nn.Linear(32, 3).double()
        self.rate, self.unrelated = 0.2, []

    def on_train_batch_end(self, *_):
        self.rate *= 0.9
        self.unrelated.append(self)

    def forward(self, x):
        return self.head(F.dropout(self.conv(x).relu(), self.rate, self.training).view(x.size(0), -1))

    def configure_optimizers(self):
        return sgd(self.parameters())


def test_a_module_that_is_its_own_network():
    fused, looped = (gossip(OwnLayers(), val=val_loader(), strategy={"fuse": fuse}) for fuse in (True, False))
    assert_close(node_states(fused), PlainGossip(OwnLayers()).run().states)
    assert_close(fused.callback_metrics, looped.callback_metrics)


class Doubled(ImageClassifier):
    def training_step(self, batch, batch_idx):
        return 2 * super().training_step(batch, batch_idx)


class Penalized(ImageClassifier):
    def loss(self, outputs, targets):
        return super().loss(outputs, targets) + 0.1 * sum(p.square().sum() for p in self.parameters())


@pytest.mark.parametrize("rule", ["dsgd", "qg-gutm"])
@pytest.mark.parametrize("cls", [ImageClassifier, Doubled, Penalized])
def test_our_own_module_and_a_subclass_that_changes_its_step(cls, rule):
    options = {"val": val_loader(), "accumulate_grad_batches": 2, "log_every_n_steps": 1}
    strategies = ({"fuse": fuse, "algorithm": rule} for fuse in (True, False))
    fused, looped = (gossip(cls(Classifier().model), strategy=strategy, **options) for strategy in strategies)
    assert fused.strategy.fused and not looped.strategy.fused
    assert_close(node_states(fused), node_states(looped))
    assert_close(fused.callback_metrics, looped.callback_metrics, 1e-6)


def test_the_loop_takes_over_from_our_own_module_at_the_rules_point(monkeypatch):
    fused = gossip(ImageClassifier(Classifier().model), strategy={"algorithm": "qg-gutm"})
    monkeypatch.setattr(FusedNetwork, "group_size", lambda *_: 0)
    looped = gossip(ImageClassifier(Classifier().model), strategy={"algorithm": "qg-gutm"})
    assert fused.strategy.fused and not looped.strategy.fused
    assert_close(node_states(fused), node_states(looped))


def test_a_callback_that_reads_gradients_sees_each_nodes():
    class Reader(L.Callback):
        def on_after_backward(self, trainer, pl_module):
            norms.append(pl_module.model[0].weight.grad.norm().item())

    norms = []
    assert not gossip(Classifier(), callbacks=[Reader()]).strategy.fused
    assert len(set(norms)) == 6 * 5
