from contextlib import contextmanager

import lightning as L
import pytest
import torch
from burst_fixtures import Learner, trainer
from ranks import run_ranks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from litflock.common.events import StrategyListener
from litflock.strategies import GossipStrategy
from litflock.strategies.gossip.net.group.end import GroupEnd


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs)


class BackwardHook(L.Callback):
    def on_before_backward(self, *_):
        pass


class Waits(L.Callback, StrategyListener):
    """Notes for each wait inside a step whether it was announced as a gap, and checks that events do not nest."""

    def __init__(self):
        self.open, self.is_in_step, self.were_idle = [], False, []

    def on_train_batch_start(self, *_):
        self.is_in_step = True

    def on_train_batch_end(self, *_):
        self.is_in_step = False

    def on_communication_start(self):
        assert not self.open
        self.open.append("communication")

    def on_idle_start(self, gap):
        assert self.open == ["communication"]
        self.open.append("idle")

    def on_communication_end(self):
        self.open.pop()

    def on_idle_end(self, gap):
        self.open.pop()

    @contextmanager
    def waiting(self, rank):
        if self.is_in_step:
            self.were_idle.append("idle" in self.open)
        yield


@pytest.mark.slow
def test_every_wait_in_a_shared_step_is_an_idle_gap():
    def job():
        data = TensorDataset(torch.randn(32, 6), torch.arange(32) % 3)
        cases = {
            "plain": (nn.Linear(6, 3), []),
            "hook": (nn.Linear(6, 3), [BackwardHook()]),
            "BatchNorm": (nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)), []),
            "buffer": (Counting(), []),
        }
        were_idle = {}
        for name, (network, callbacks) in cases.items():
            strategy, waits = GossipStrategy(nodes=2), Waits()
            strategy.events.listeners.append(waits)
            GroupEnd._waiting = waits.waiting
            fitter = trainer(strategy=strategy, devices=2, max_steps=3, callbacks=[waits, *callbacks])
            fitter.fit(Learner(network), DataLoader(data, 4))
            were_idle[name] = set(waits.were_idle)
        return were_idle

    for were_idle in run_ranks(job, 2):
        assert were_idle == {name: {True} for name in ("plain", "hook", "BatchNorm", "buffer")}
