"""Opacus under gossip: the steps against Opacus under plain Lightning, what leaves a node, and what is refused."""

from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from opacus.utils.batch_memory_manager import wrap_data_loader
from plain_gossip import BATCH, NODES, QUIET, Classifier, assert_close, gossip, images, mlp, node_states
from private_modules import ADAPTIVE, ByHand, Ghost, Private, histories, quiet_opacus, sites
from ranks import run_ranks
from separate_runs import separate_runs
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from litflock.common.errors import UsageError
from litflock.strategies.gossip.adapter.privacy.mechanism import torch_generator
from litflock.strategies.gossip.adapter.skew import SkewWarning
from litflock.strategies.gossip.algorithms import ALGORITHMS

pytestmark = quiet_opacus
DSGD, ALONE = {"algorithm": "dsgd"}, {"algorithm": "dsgd", "local_steps": 99}


def whole_shards():
    """Each batch is all of a node's records, so that their secret order does not matter."""
    return sites([BATCH] * NODES)


@pytest.mark.parametrize(
    "make",
    [
        Private,
        ByHand,
        Ghost,
        partial(Private, clipping="per_layer", max_grad_norm=[0.1, 0.2, 0.1, 0.3]),
        partial(Private, **ADAPTIVE),
        partial(ByHand, **ADAPTIVE),
    ],
    ids=["flat", "by hand", "ghost", "per layer", "adaptive", "adaptive by hand"],
)
def test_each_node_clips_and_keeps_accounts_as_a_run_of_its_own_does(make):
    plain = [each.lightning_module for each in separate_runs(make, whole_shards())]
    trainer = gossip(make(), whole_shards(), strategy=DSGD)
    assert_close(node_states(trainer), [module.state_dict() for module in plain], 1e-7)
    assert histories(trainer) == [module.engine.accountant.history for module in plain] == [[(0, 1, 2)]] * NODES


@pytest.mark.parametrize(("accumulate", "rule"), [(1, "dsgd"), (2, "dsgd"), (1, None)])
def test_a_step_on_a_pooled_loader_is_as_long_as_a_plain_one(accumulate, rule):
    same = DataLoader(TensorDataset(*(each.repeat_interleave(80, 0) for each in images(1, 0).tensors)), BATCH)
    plain, ours, options = Private(), Private(), {"max_steps": 2, "accumulate_grad_batches": accumulate}
    L.Trainer(accelerator="cpu", **QUIET, **options).fit(plain, same)
    gossip(ours, same, strategy={"algorithm": rule, "graph": None}, **options)
    assert_close(ours.state_dict(), plain.state_dict())


class Clipped(Classifier):
    """Its plain gradient is the mean of the clipped ones."""

    def training_step(self, batch, batch_idx):
        parameters, total = list(self.parameters()), 0
        for x, y in zip(*batch, strict=True):
            grads = torch.autograd.grad(nn.functional.cross_entropy(self(x[None]), y[None]), parameters)
            factor = (0.3 / (torch.cat([each.flatten() for each in grads]).norm() + 1e-6)).clamp(max=1)
            total += factor * sum((grad * each).sum() for grad, each in zip(grads, parameters, strict=True))
        return total / BATCH


@pytest.mark.parametrize("rule", ALGORITHMS)
def test_every_rule_sees_the_released_gradient_and_nothing_else(rule):
    strategy = {"algorithm": rule, "fuse": False, "nodes": 4}
    strategy["local_steps"] = 2 if rule in ("fedprox", "scaffold", "diloco", "noloco") else 1
    runs = [
        gossip(module, sites([BATCH] * 4), strategy=strategy, max_epochs=3)
        for module in (Private(), Clipped(mlp, partial(torch.optim.SGD, lr=0.1)))
    ]
    assert_close(*map(node_states, runs), 1e-8)


def test_auto_corrects_the_optimizer_inside_opacuss():
    adam = partial(torch.optim.Adam, lr=0.01, weight_decay=0.01)
    modules = Private(optimizer=adam), Clipped(mlp, adam)
    runs = [
        gossip(each, whole_shards(), strategy={"algorithm": "auto", "graph": "ring", "fuse": False}) for each in modules
    ]
    assert_close(*map(node_states, runs), 1e-6)


def test_the_skew_warning_sketches_only_released_gradients(monkeypatch):
    norms = []
    monkeypatch.setattr(SkewWarning, "observe", lambda self, step, rows: norms.extend(rows.norm(dim=1).tolist()))
    gossip(Private(max_grad_norm=0.01), max_epochs=1)
    assert 0 < max(norms) <= 0.01


def test_a_checkpoint_between_accumulated_batches_holds_no_gradient(tmp_path):
    class Saves(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if index == 0:
                trainer.save_checkpoint(tmp_path / "half.ckpt")

    def saved(seed):
        train = sites([2 * BATCH] * NODES, seed=seed)
        gossip(Private(), train, callbacks=[Saves()], accumulate_grad_batches=2, max_epochs=1)
        section = torch.load(tmp_path / "half.ckpt", weights_only=True)["gossip"]
        records = [{key: part for key, part in each.items() if key != "logged"} for each in section["nodes"]]
        return repr([records, section["rule"], section["common"]])

    assert saved(0) == saved(100)


def noise_by_node(seed=None, devices=1, make=Private, **options):
    """What one step adds to each node's first layer, before any exchange, in units of the noise's deviation."""
    module = make(noise_multiplier=1e4, seed=seed, optimizer=partial(torch.optim.SGD, lr=1.0))
    start = module.model[1].weight.detach().clone()
    trainer = gossip(module, strategy=ALONE, max_steps=1, devices=devices, **options)
    return torch.stack([state["model.1.weight"] - start for state in node_states(trainer)]).flatten(1) * BATCH / 3e3


def test_noise_has_the_right_size_differs_between_nodes_and_does_not_follow_the_runs_seed():
    noise = noise_by_node()
    assert noise.std().item() == pytest.approx(1, abs=0.15)
    assert (torch.cat([noise, noise_by_node()]).corrcoef() - torch.eye(2 * NODES)).abs().max() < 0.45


def test_a_generator_of_the_users_makes_the_noise_repeatable_on_any_processes():
    noise = noise_by_node(seed=3)
    assert (noise.corrcoef() - torch.eye(NODES)).abs().max() < 0.3
    assert_close(run_ranks(noise_by_node, 2, 3, 2)[0], noise)


def test_the_noise_generator_gets_a_whole_state_and_not_32_bits():
    source, twister = np.random.default_rng(0), np.random.MT19937()
    source.integers(2**63)
    twister.state = {"bit_generator": "MT19937", "state": {"key": source.integers(2**32, size=624), "pos": 624}}
    ours = torch.randint(2**16, [700], generator=torch_generator(np.random.default_rng(0), torch.device("cpu")))
    assert ours.tolist() == (twister.random_raw(700) % 2**16).tolist()


@pytest.mark.parametrize(("skipped", "accumulate"), [({0}, 1), ({0}, 2), ({0, 1}, 2)])
def test_the_noise_does_not_show_that_a_batch_was_skipped(skipped, accumulate):
    class Skips(Private):
        def training_step(self, batch, batch_idx):
            return None if batch_idx in skipped else super().training_step(batch, batch_idx)

    full, partly = (noise_by_node(3, make=make, accumulate_grad_batches=accumulate) for make in (Private, Skips))
    assert_close(partly, full, 1e-3)


def test_a_record_that_is_not_finite_counts_as_zero_and_stops_nobody():
    def trained(bad_input):
        class Masks(Private):
            def training_step(self, batch, batch_idx):
                losses = nn.functional.cross_entropy(self(batch[0]), batch[1], reduction="none")
                return (losses * (batch[0].flatten(1)[:, 0] != 99)).mean()

        train = whole_shards()
        train.dataset.node_datasets[1].tensors[0][2] = bad_input
        return node_states(gossip(Masks(), train))

    with pytest.warns(UserWarning, match="A record of node 1"):
        assert_close(trained(torch.nan), trained(99))


def with_batch_norm(**options):
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(36, **options).requires_grad_(False), nn.Linear(36, 3))


class FixedStatistics(Private):
    def on_train_epoch_start(self):
        self.model[1].eval()


@pytest.mark.parametrize("strategy", [{"algorithm": "auto"}, {**DSGD, "mix_buffers": True}, {"algorithm": "fedavg"}])
def test_batch_norm_trains_in_eval_mode_and_is_refused_before_its_statistics_leave(strategy):
    for state in node_states(gossip(FixedStatistics(with_batch_norm), strategy=strategy)):
        assert not state["model.1.running_mean"].any()
    module = Private(with_batch_norm)
    with pytest.raises(UsageError, match=r"running_mean was changed in training_step"):
        gossip(module, strategy=strategy)
    assert not module.model[1].running_mean.any()


@pytest.mark.parametrize("hook", ["training_step", "validation_step", "on_train_batch_start"])
@pytest.mark.parametrize("size", [1, 2**18])
def test_a_buffer_that_a_step_or_hook_writes_is_refused_and_put_back(hook, size):
    def writes(self, batch, index):
        self.largest.fill_(batch[0].max())
        return getattr(Private, hook)(self, batch, index)

    module = type("Writes", (Private,), {hook: writes})()
    module.register_buffer("largest", torch.zeros(size))
    with pytest.raises(UsageError, match=f"largest was changed in {hook}"):
        gossip(module, val=DataLoader(images(4, 0), 4))
    assert not module.largest.any()


def test_an_average_of_the_weights_is_no_leak():
    assert histories(gossip(Private(), whole_shards(), callbacks=[EMAWeightAveraging()])) == [[(0, 1, 2)]] * NODES


class TwoOptimizers(ByHand):
    def configure_optimizers(self):
        return super().configure_optimizers(), torch.optim.SGD([self.extra], 0.1)

    def configure_model(self):
        self.extra = nn.Parameter(torch.zeros(1).double())


class ReturnsThePlainOne(Private):
    def configure_optimizers(self):
        return super().configure_optimizers().original_optimizer


class OwnHook(Private):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.attach_step_hook(lambda _: self.engine.accountant.step(noise_multiplier=1, sample_rate=1e-3))
        return optimizer


class SignalsSkips(ByHand):
    def on_train_batch_start(self, batch, batch_idx):
        self.optimizers().optimizer.signal_skip_step(True)


def weighted():
    return DataLoader(images(40, 0), BATCH, sampler=WeightedRandomSampler(range(1, 41), 40))


def split_by_memory_manager():
    return wrap_data_loader(data_loader=DataLoader(images(40, 0), BATCH), max_batch_size=2, optimizer=None)


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (Private, {"gradient_clip_val": 1.0}, "max_grad_norm"),
        (Private, {"strategy": {"fuse": True}}, "cannot be fused"),
        (TwoOptimizers, {}, "extra is trained by an optimizer that is not Opacus's"),
        (ReturnsThePlainOne, {}, "is trained by an optimizer that is not Opacus's"),
        (OwnHook, {}, "step hook"),
        (partial(Private, grad_sample_mode="ghost"), {}, "Ghost clipping"),
        (partial(Private, partial(with_batch_norm, track_running_stats=False)), {}, "normalizes by the batch"),
        (SignalsSkips, {}, "BatchMemoryManager"),
        (Private, {"train": split_by_memory_manager()}, "BatchMemoryManager"),
        (ByHand, {"train": split_by_memory_manager()}, "BatchMemoryManager"),
        (Private, {"train": weighted()}, "equally likely"),
        (partial(Private, loader=whole_shards()), {"train": [whole_shards(), whole_shards()]}, "several training"),
    ],
)
def test_what_cannot_be_made_private_is_refused(make, options, reason):
    with pytest.raises(UsageError, match=reason):
        gossip(make(), **options)
