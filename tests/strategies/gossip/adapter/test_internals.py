"""Replacing a private attribute that Lightning has renamed would do nothing, silently."""

import inspect
from contextlib import ExitStack

import pytest
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from plain_gossip import Classifier, default_gossip

from litflock.strategies.gossip.adapter import internals


def test_lightning_has_all_that_gossip_replaces(monkeypatch):
    trainer, replaced, seen = default_gossip(Classifier()), internals.replaced, []

    def checked(owner, name, value):
        assert hasattr(owner, name), f"{type(owner).__name__}.{name} is gone"
        seen.append(name)
        return replaced(owner, name, value)

    monkeypatch.setattr(internals, "replaced", checked)
    with ExitStack() as stack:
        internals.disable_data_parallelism(trainer, stack)
        internals.defer_before_transfer(trainer, stack)
        internals.prepare_resume(trainer, {"loops": {"fit_loop": trainer.fit_loop.state_dict()}}, True, stack)
        internals.send_to_loggers(trainer, {})
        internals.split_predictions(trainer, bool, stack)
    assert len(seen) == 7 and "_restarting" in vars(trainer.fit_loop)


@pytest.mark.parametrize(
    ("owner", "use"),
    [
        (_TrainingEpochLoop, "self._broadcast_sigterm_tensor()"),
        (_TrainingEpochLoop, "._on_before_batch_transfer("),
        (_SignalConnector, "[self._sigterm_notifier_fn]"),
        (_FitLoop, "self._iteration_based_training()"),
    ],
)
def test_lightning_still_calls_it(owner, use):
    assert use in inspect.getsource(owner)
