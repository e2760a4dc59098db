"""Callbacks and hooks that read the weights, and steps that burst training cannot run."""

import os

import lightning as L
import pytest
import torch
from burst_fixtures import Learner, batches, distance, trainer
from lightning.pytorch.callbacks import EMAWeightAveraging, LearningRateMonitor, Timer
from ranks import run_ranks

from litflock.callbacks import LatencyProfiler
from litflock.common.errors import UsageError
from litflock.lit_models import LitLeNet
from litflock.strategies import BurstParallelStrategy
from litflock.strategies.burst.readers import weight_readers


class Sums(L.Callback):
    def __init__(self):
        self.sums = []

    def note(self, trainer, module, *_):
        self.sums.append(sum(parameter.sum().item() for parameter in module.parameters()))


class EachStep(Sums):
    on_train_batch_end = Sums.note


class EachEpoch(Sums):
    on_train_epoch_end = Sums.note


class ClipsByTheLargest(L.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.05, norm_type="inf")


def fit(callback, widths=None, build=Learner):
    torch.manual_seed(0)
    module, rank = build().double(), int(os.environ["RANK"]) if widths else None
    strategy = {"strategy": BurstParallelStrategy(widths=widths), "devices": 2} if widths else {"devices": 1}
    fitter = trainer(callbacks=[callback], precision="64-true", max_epochs=2, **strategy)
    fitter.fit(module, batches([(3, 2), (4, 4), (2, 3)], rank), batches([(2, 2)], rank))
    seen = torch.tensor(getattr(callback, "sums", [0.0]), dtype=torch.float64)
    return {**module.state_dict(), "val/loss": fitter.callback_metrics["val/loss"], "seen": seen}


def test_callbacks_see_the_weights_and_gradients_of_one_process_on_every_rank():
    kinds = [lambda: EMAWeightAveraging(decay=0.5), EachStep, EachEpoch, ClipsByTheLargest]
    ranks = run_ranks(lambda: [fit(kind(), [2, 1]) for kind in kinds], 2)
    for index, kind in enumerate(kinds):
        expected = fit(kind())
        assert max(distance(outcomes[index], expected) for outcomes in ranks) < 1e-6


def test_only_code_that_may_read_weights_costs_the_messages():
    unconcerned = EachStep()
    unconcerned.reads_weights = False
    usual = [LatencyProfiler(), LearningRateMonitor(), Timer(), EachEpoch(), unconcerned]
    for callbacks, readers in (usual, []), ([EachStep()], ["EachStep"]):
        fitter = L.Trainer(callbacks=callbacks, accelerator="cpu", logger=False)
        fitter.strategy.connect(LitLeNet())
        assert weight_readers(fitter) == readers


def test_a_training_step_with_another_loss_is_refused_on_every_rank():
    class Penalised(Learner):
        def loss(self, outputs, targets):
            return super().loss(outputs, targets)

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + 0.01 * self.network.head[0].weight.square().sum()

    def job():
        with pytest.raises(UsageError, match=r"Penalised\.training_step gives another loss"):
            fit(L.Callback(), [2, 1], Penalised)

    run_ranks(job, 2)
