"""A step that passes values across its call of the network through shared state gives the loop's weights."""

import threading
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from plain_gossip import Classifier, assert_close, gossip, node_states
from torch.nn import functional as F

from litflock.common.errors import UsageError
from litflock.strategies import shared
from litflock.strategies.gossip.execution.fx import FusedNetwork

CONTEXT, STACK, BUFFER, LOCAL = {"weight": 1}, [], torch.zeros(4, dtype=torch.long), threading.local()
OTHER_FILE, OPTIONS, TABLE = ModuleType("other_file"), SimpleNamespace(weights=[1.0]), np.ones(600_000)


@pytest.fixture(autouse=True)
def groups_of_five(monkeypatch):
    monkeypatch.setattr(FusedNetwork, "group_size", lambda *_: 5)


def set_global(_, labels):
    global LABELS
    LABELS = labels


def in_a_closure():
    kept = None

    def put(_, labels):
        nonlocal kept
        kept = labels

    return put, lambda _: kept


PLACES = {
    "a global's entry": (lambda _, y: CONTEXT.update(labels=y), lambda _: CONTEXT["labels"]),
    "a new global": (set_global, lambda _: LABELS),
    "a stack": (lambda _, y: STACK.append(y), lambda _: STACK.pop()),
    "a tensor": (lambda _, y: BUFFER.data.copy_(y), lambda _: BUFFER.clone()),
    "another file": (lambda _, y: setattr(OTHER_FILE, "labels", y), lambda _: OTHER_FILE.labels),
    "a thread's own": (lambda _, y: setattr(LOCAL, "labels", y), lambda _: LOCAL.labels),
    "a closure": in_a_closure(),
    "the class": (lambda self, y: setattr(type(self), "labels", y), lambda self: self.labels),
    "a marked dict": (lambda self, y: self.marked.update(labels=y), lambda self: self.marked["labels"]),
    "the trainer": (lambda self, y: setattr(self.trainer, "labels", y), lambda self: self.trainer.labels),
}


def module_with(before, after):
    class Module(Classifier):
        def training_step(self, batch, batch_idx):
            before(self, batch[1])
            return after(self, self(batch[0]), batch[1])

    module = Module()
    module.marked = shared({})
    return module


def fuses_and_equals_the_loop(before, after):
    fused, looped = (gossip(module_with(before, after), strategy={"fuse": each}) for each in ("auto", False))
    assert_close(node_states(fused), node_states(looped))
    return fused.strategy.fused


@pytest.mark.parametrize("place", PLACES)
def test_labels_kept_in_shared_state(place):
    put, get = PLACES[place]
    assert not fuses_and_equals_the_loop(put, lambda self, logits, _: F.cross_entropy(logits, get(self)))


def test_a_late_write_by_one_node_spares_those_that_wait():
    def before(self, _):
        CONTEXT["weight"] = 3 if (self.global_step, self.trainer.strategy.current_node) == (2, 3) else 1

    fuses_and_equals_the_loop(before, lambda _, logits, y: CONTEXT["weight"] * F.cross_entropy(logits, y))


def test_reading_shared_state_and_recording_after_the_call_stay_fused():
    def after(self, logits, y):
        self.marked[len(self.marked)] = logits.detach()
        return OPTIONS.weights[0] * F.cross_entropy(logits, y)

    assert fuses_and_equals_the_loop(lambda *_: OPTIONS.weights[0], after)


def test_a_global_that_is_too_large_to_check_loops():
    assert not fuses_and_equals_the_loop(lambda *_: TABLE[0], lambda _, logits, y: F.cross_entropy(logits, y))


def test_insisting_names_the_variable():
    module = module_with(PLACES["a global's entry"][0], lambda _, logits, y: F.cross_entropy(logits, y))
    with pytest.raises(UsageError, match="writes to `CONTEXT`"):
        gossip(module, strategy={"fuse": True})
