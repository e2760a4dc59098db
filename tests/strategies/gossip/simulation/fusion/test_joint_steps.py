"""A step that only computes runs once for a group. Any other must get its turns, and lose nothing by the trial."""

import gc
import math
import random
import weakref

import lightning as L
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
    node_states,
    tokens,
    train_loader,
)
from tiny_transformers import Wrapper, bert, text_loader
from torch import nn
from torch.nn import functional as F
from torchmetrics import MeanMetric

from litflock.strategies.gossip.execution.fx import FusedNetwork
from litflock.strategies.gossip.simulation.fusion.joint.backend import Joint
from litflock.strategies.gossip.simulation.fusion.vmap import rules

BATCHES = 6
SMOOTHING, MARKER, SEEN, COUNT = 0.1, object(), [], 0


@pytest.fixture
def joined(monkeypatch):
    """The slots of each group whose step has run as one."""
    seen, real = [], Joint._finish

    def noting(self, steps, slots, *args):
        outputs = real(self, steps, slots, *args)
        seen.extend(slots)
        return outputs

    monkeypatch.setattr(Joint, "_finish", noting)
    monkeypatch.setattr(FusedNetwork, "group_size", lambda *_: 2)
    return seen


class Stranger(Classifier):
    scale, marker = 2, MARKER

    def __init__(self, network=cnn):
        super().__init__(network)
        self.hparams.update(smoothing=0.2, extra=None)
        self.criterion = nn.CrossEntropyLoss(label_smoothing=0.3)
        self.weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]).double())
        self.outputs, self.calls, self.mean = [], 0, MeanMetric()

    @property
    def share(self):
        return 1 / self.scale

    @property
    def ticket(self):
        self.calls += 1
        return self.calls

    @staticmethod
    def squash(logits, by=3):
        return logits / by

    def shared_step(self, x, y, stage):
        loss = self.criterion(self.squash(self.model.forward(x)), y)
        self.log(f"{stage}_loss", loss)
        return loss

    def __getattr__(self, name):
        return None if name == "made_up" else super().__getattr__(name)


def module_with(step, *args):
    class Module(Stranger):
        def training_step(self, batch, batch_idx):
            return step(self, *batch, batch_idx)

    return Module(*args)


def loss_of(self, x, y):
    return F.cross_entropy(self(x), y)


def logs_and_goes_on(self, x, y, index):
    logits = self(x)
    loss = F.cross_entropy(logits, y)
    self.log("plain", loss, on_epoch=True)
    loss += 0.1 * logits.square().mean()
    self.log("hits", (logits.argmax(1) == y).double().mean(), on_epoch=True, reduce_fx="max")
    return loss


COMPUTING = {
    "plain": lambda self, x, y, _: loss_of(self, x, y),
    "logs": logs_and_goes_on,
    "helpers": lambda self, x, y, _: self.shared_step(x, y, "train") * self.share,
    "hparams": lambda self, x, y, _: F.cross_entropy(self(x), y, label_smoothing=self.hparams.smoothing),
    "globals": lambda self, x, y, _: F.cross_entropy(self(x * math.pi), y, label_smoothing=SMOOTHING),
    "identity": lambda self, x, y, _: loss_of(self, x, y) * (2 if self.marker is MARKER else 3),
    "none": lambda self, x, y, _: loss_of(self, x, y) * (2 if self.hparams["extra"] is None else 3),
    "ignored": lambda self, x, y, _: F.cross_entropy(self(x), y.where(torch.arange(len(y)) > 1, -100)),
    "soft": lambda self, x, y, _: F.cross_entropy(self(x), F.one_hot(y, 3).double()),
    "loop": lambda self, x, y, _: sum(each.max() for each in self(x)),
}


@pytest.mark.parametrize("name", COMPUTING)
def test_a_step_that_only_computes_runs_once_for_a_group(name, joined):
    trainer = gossip(module_with(COMPUTING[name]))
    assert joined == [*range(NODES)] * BATCHES and trainer.strategy.fused
    assert_close(node_states(trainer), PlainGossip(module_with(COMPUTING[name])).run().states)
    looped = gossip(module_with(COMPUTING[name]), strategy={"fuse": False})
    assert_close(trainer.callback_metrics, looped.callback_metrics, 1e-6)


def test_under_vmap_with_dropout_and_accumulation(joined):
    trainer = gossip(Classifier(Transformer), train_loader(tokens), accumulate_grad_batches=2)
    assert len(joined) == NODES * BATCHES
    assert_close(
        node_states(trainer), PlainGossip(Classifier(Transformer), train_loader(tokens), accumulate=2).run().states
    )


def test_nodes_on_different_sides_of_a_branch_in_the_network(joined):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = cnn(), cnn()

        def forward(self, x):
            return self.left(x) if x.sum() > 0 else self.right(x)

    trainer = gossip(Classifier(Branching), strategy={"fuse": True})
    assert len(joined) == NODES * BATCHES
    assert_close(node_states(trainer), PlainGossip(Classifier(Branching)).run().states)


def test_a_model_of_transformers_and_texts_of_unequal_length(joined):
    gossip(Wrapper(bert), text_loader(NODES), max_epochs=1)
    assert len(joined) == NODES * 3
    joined.clear()
    assert gossip(Wrapper(bert), text_loader(NODES, shortest=4), max_epochs=1).strategy.fused
    assert not joined


def test_hooks_get_each_nodes_own_output(joined):
    class Module(Classifier):
        def training_step(self, batch, batch_idx):
            logits = self(batch[0])
            loss = F.cross_entropy(logits, batch[1])
            self.log_dict({"loss": loss, "one": 1.0}, on_epoch=True)
            return {"loss": loss, "classes": logits.argmax(1), "stage": "train"}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.seen = [*getattr(self, "seen", []), (outputs["stage"], outputs["classes"].tolist())]
            self.total = getattr(self, "total", 0) + outputs["loss"].item()

    fused, looped = (gossip(Module(), strategy={"fuse": each}, accumulate_grad_batches=3) for each in (True, False))
    assert len(joined) == NODES * BATCHES
    assert fused.strategy.map_nodes(lambda each: each.seen) == looped.strategy.map_nodes(lambda each: each.seen)
    totals = [trainer.strategy.map_nodes(lambda each: each.total) for trainer in (fused, looped)]
    assert totals[0] == pytest.approx(totals[1])
    assert fused.strategy.node_metrics["loss"] == pytest.approx(looped.strategy.node_metrics["loss"])


def test_a_groups_pass_is_let_go_before_the_next_begins(joined, monkeypatch):
    earlier, alive, real = [], [], Joint._passes

    def noting(*args):
        alive.extend(each for each in earlier if each() is not None)
        passes = real(*args)
        earlier.extend(map(weakref.ref, passes))
        return passes

    monkeypatch.setattr(Joint, "_passes", noting)
    gc.disable()
    try:
        gossip(Classifier())
    finally:
        gc.enable()
    assert len(earlier) == 3 * BATCHES and not alive


def then(effect):
    """After the call, when BatchNorm's statistics have moved."""

    def step(self, x, y, index):
        loss = loss_of(self, x, y)
        return loss * (effect(self, loss, index) or 1)

    return step


def counts_in_a_global(*_):
    global COUNT
    COUNT += 1


def counts_in_an_attribute(self, *_):
    self.calls += 1


def counts_in_a_default(*_, seen=SEEN):
    seen.append(1)


def hides_its_errors(self, loss, index):
    try:
        return 2 if loss.item() > 1 else 3
    except:  # noqa: E722
        return 5


def matches(self, *_):
    match self.outputs:
        case []:
            return 2
    return 3


def imports(*_):
    import random

    return random.randint(2, 2)


def changes_the_batch(self, x, y, index):
    return loss_of(self, x.mul_(2), y)


DOING_MORE = {
    "list": then(lambda self, loss, _: self.outputs.append(loss.detach())),
    "global list": then(lambda *_: SEEN.append(1)),
    "global": then(counts_in_a_global),
    "attribute": then(counts_in_an_attribute),
    "default": then(counts_in_a_default),
    "property": then(lambda self, *_: self.ticket),
    "metric": then(lambda self, loss, _: self.mean.update(loss.detach())),
    "print": then(lambda *_: print(end=".")),
    "index": then(lambda self, loss, index: 2 if index == 2 else 1),
    "truth of the index": then(lambda self, loss, index: 2 if index else 1),
    "truth of a list": then(lambda self, *_: 2 if self.outputs else 3),
    "value": then(lambda self, loss, _: 2 if loss > 100 else 1),
    "handler": then(hides_its_errors),
    "match": then(matches),
    "import": then(imports),
    "made-up attribute": then(lambda self, *_: 2 if self.made_up is None else 3),
    "python's random": then(lambda *_: random.randint(2, 2)),
    "torch's random": lambda self, x, y, _: F.cross_entropy(self(x) + torch.randn_like(y.double())[:, None], y),
    "dropout": lambda self, x, y, _: F.cross_entropy(F.dropout(self(x)), y),
    "buffer": lambda self, x, y, _: self.weighted(self(x), y),
    "weights": lambda self, x, y, _: loss_of(self, x, y) + sum(each.sum() for each in self.parameters()) / 99,
    "two calls": lambda self, x, y, _: loss_of(self, x, y) + loss_of(self, -x, y),
    "mask": lambda self, x, y, _: self(x)[y > 0].sum() / 9,
    "batch": changes_the_batch,
}


@pytest.mark.parametrize("name", DOING_MORE)
def test_any_other_step_gets_its_turns_and_each_effect_happens_once(name, joined, capsys):
    def effects(run):
        global COUNT
        SEEN.clear()
        COUNT = 0
        result = run(module_with(DOING_MORE[name]))
        return result, (len(SEEN), COUNT, capsys.readouterr().out)

    def own_state(module):
        return module.calls, len(module.outputs), module.mean.update_count

    (trainer, found), (plain, wanted) = effects(gossip), effects(lambda module: PlainGossip(module).run())
    assert not joined and trainer.strategy.fused
    assert found == wanted
    assert trainer.strategy.map_nodes(own_state) == list(map(own_state, plain.models))
    assert_close(node_states(trainer), plain.states)


def test_a_step_that_asks_for_its_node_gets_it(joined):
    step = then(lambda self, *_: 1 + self.trainer.strategy.current_node)
    fused, looped = (gossip(module_with(step), strategy={"fuse": each}) for each in (True, False))
    assert not joined
    assert_close(node_states(fused), node_states(looped))


@pytest.mark.parametrize("where", ["step", "network"])
def test_attributes_that_come_to_differ_between_nodes(where, joined):
    class Module(Classifier):
        weight, batches = 1.0, 0

        def training_step(self, batch, batch_idx):
            return self.weight * F.cross_entropy(self(batch[0]), batch[1])

        def on_train_batch_end(self, *_):
            self.batches += 1
            value = 0.1 * self.batches
            if self.batches == 3:
                value += self.model[5].bias[0].item() % 0.1
            setattr(*((self, "weight") if where == "step" else (self.model[4], "p")), value)

    fused, looped = (gossip(Module(), strategy={"fuse": each}) for each in ("auto", False))
    assert 3 * NODES <= len(joined) < 4 * NODES
    assert_close(node_states(fused), node_states(looped))


def test_a_network_that_changes_its_input_is_found_out(joined):
    class Halving(nn.Sequential):
        def forward(self, x):
            return super().forward(x.mul_(0.5))

    def step(self, x, y, index):
        return loss_of(self, x, y) * x.abs().mean()

    trainer = gossip(module_with(step, lambda: Halving(*cnn())))
    assert not joined
    assert_close(node_states(trainer), PlainGossip(module_with(step, lambda: Halving(*cnn()))).run().states)


def test_a_step_that_vmap_gets_wrong_is_found_out(joined, monkeypatch):
    monkeypatch.setitem(rules._RULES, F.cross_entropy, lambda _, func, *args, **kwargs: 2 * func(*args, **kwargs))
    trainer = gossip(Classifier())
    assert not joined
    assert_close(node_states(trainer), PlainGossip(Classifier()).run().states)


def test_a_node_whose_labels_are_all_ignored_gets_no_gradient_as_in_torch(joined):
    def unlabelled_first(count, node):
        data = images(count, node)
        data.tensors[1][: count * (node == 0)] = -100
        return data

    trainer = gossip(Classifier(), train_loader(unlabelled_first))
    assert len(joined) == NODES * BATCHES and math.isnan(trainer.strategy.node_metrics["loss"][0])
    assert_close(node_states(trainer), PlainGossip(Classifier(), train_loader(unlabelled_first)).run().states)


@pytest.mark.parametrize(
    ("step", "error", "words"),
    [
        (lambda self, x, y, _: F.cross_entropy(self(x), y + 5), IndexError, "out of bounds"),
        (lambda self, x, y, _: self(x).sum(1), RuntimeError, "scalar outputs"),
        (lambda self, x, y, _: loss_of(self, x, y).detach(), RuntimeError, "does not require grad"),
        (lambda self, x, y, _: loss_of(self, x, y) * self.absent, AttributeError, "absent"),
    ],
)
def test_a_faulty_step_raises_its_own_error(step, error, words, joined):
    with pytest.raises(error, match=words):
        gossip(module_with(step))


def test_a_precision_plug_in_with_its_own_backward_sees_each_nodes_loss(joined):
    class Counting(L.pytorch.plugins.Precision):
        losses = 0

        def backward(self, *args, **kwargs):
            self.losses += 1
            super().backward(*args, **kwargs)

    gossip(Classifier(), plugins=(plugin := Counting()))
    assert not joined and plugin.losses == NODES * BATCHES
