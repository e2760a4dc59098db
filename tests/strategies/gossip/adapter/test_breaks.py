"""Checkpoints and looks at other nodes that the module's own code asks for, and checkpoints after an exception."""

from pathlib import Path

import pytest
import torch
from joined_batches import ResNet, fit_plain, fit_shared
from lightning.pytorch.callbacks import ModelCheckpoint
from plain_gossip import Classifier, assert_close, node_states, train_loader
from ranks import run_ranks

from litflock.strategies.gossip.errors import UnsupportedError

CALLS = {
    "save_checkpoint": lambda trainer: trainer.save_checkpoint("own.ckpt"),
    "map_nodes": lambda trainer: trainer.strategy.map_nodes(lambda module: module.calls),
    "map_average": lambda trainer: trainer.strategy.map_average(lambda module: module.calls),
    "node_state_dict": lambda trainer: trainer.strategy.node_state_dict(1),
}
RULES = [{}, {"algorithm": "dsgd", "graph": "ring"}]


def calling(hook, call):
    """After the call, the hook goes on to read and to change the node."""

    class Calling(Classifier):
        def __init__(self):
            super().__init__(ResNet)
            self.calls, self.seen = 0, []

    def own(self, *args):
        call(self.trainer)
        self.calls += 1
        weight = self.model.head.weight
        self.seen.append((self.trainer.strategy.current_node, weight.sum().item()))
        if "train" in hook and not hook.endswith("step"):
            weight.data.mul_(0.9)
        return getattr(Classifier, hook)(self, *args)

    setattr(Calling, hook, own)
    return Calling()


def outcome(trainer):
    return node_states(trainer), trainer.strategy.map_nodes(lambda module: module.seen)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "hook", ["on_train_batch_start", "on_train_batch_end", "on_train_epoch_end", "on_validation_epoch_end"]
)
def test_a_hook_goes_on_as_its_own_node(hook, rule):
    calls = [lambda trainer: None, lambda trainer: [call(trainer) for call in CALLS.values()]]
    without, with_calls = (
        outcome(fit_shared(calling(hook, each), val=train_loader(), strategy=rule)) for each in calls
    )
    torch.testing.assert_close(with_calls, without, rtol=0, atol=1e-12)


def save_last_in_the_hook(rule, devices=1):
    class Saving(Classifier):
        def on_train_epoch_end(self):
            self.model.head.weight.data.mul_(0.9)
            self.trainer.save_checkpoint(path := f"epoch{self.current_epoch}.ckpt")
            assert Path(path).exists()

    unbroken = node_states(fit_shared(Saving(ResNet), strategy=rule, devices=devices))
    resumed = node_states(fit_shared(Saving(ResNet), strategy=rule, devices=devices, ckpt_path="epoch0.ckpt"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-12)


@pytest.mark.parametrize("rule", RULES)
def test_a_hooks_checkpoint_is_there_at_once_and_holds_what_it_did_on_every_node(rule):
    save_last_in_the_hook(rule)


@pytest.mark.slow
def test_processes_with_unequal_numbers_of_nodes_save_in_a_hook():
    def job(folder):
        import os

        os.chdir(folder)
        save_last_in_the_hook(RULES[1], devices=3)

    run_ranks(job, 3, Path.cwd(), timeout=120)


@pytest.mark.parametrize("rule", [*RULES, {"fuse": False}])
@pytest.mark.parametrize(
    ("step", "name"), [*(("training_step", name) for name in CALLS), ("validation_step", "save_checkpoint")]
)
def test_a_step_is_refused(step, name, rule):
    with pytest.raises(UnsupportedError, match=f"{name} was called in the middle.*on_train_batch_end"):
        fit_shared(calling(step, CALLS[name]), val=train_loader(), strategy=rule)


@pytest.mark.parametrize("hook", ["training_step", "on_after_backward", "on_before_optimizer_step"])
def test_one_model_is_saved_after_an_exception_in_a_step(hook):
    class Failing(Classifier):
        def __init__(self):
            super().__init__(lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36, 3)))

    def fail(self, *args):
        if self.global_step == 4:
            raise MemoryError
        return getattr(Classifier, hook)(self, *args)

    def saved(fit, folder, **options):
        callbacks = [ModelCheckpoint(folder, save_on_exception=True, every_n_epochs=9)]
        with pytest.raises(MemoryError):
            fit(type("Failing", (Failing,), {hook: fail})(), callbacks=callbacks, enable_checkpointing=True, **options)
        return list(Path(folder).glob("*.ckpt"))

    (ours,), (plain,) = saved(fit_shared, "ours"), saved(fit_plain, "plain")
    assert_close(*(dict(torch.load(each, weights_only=True)["state_dict"]) for each in (ours, plain)), 1e-9)
    resumed, unbroken = fit_shared(Failing(), ckpt_path=ours), fit_shared(Failing())
    torch.testing.assert_close(node_states(resumed), node_states(unbroken), rtol=0, atol=1e-12)
    assert not saved(fit_shared, "gossip", strategy=RULES[1])


def test_a_hook_reads_what_the_sanity_check_has_logged_and_no_later_one_does():
    class Reading(Classifier):
        def on_validation_epoch_end(self):
            self.checked = self.trainer.callback_metrics["val_loss"].item()

        def on_train_start(self):
            assert self.checked > 0 and not self.trainer.callback_metrics

    assert fit_shared(Reading(), val=train_loader(), num_sanity_val_steps=2, max_epochs=1).global_step == 3
