"""Nodes that share a gradient hold one model, and give plain Lightning's result even if their own code touches it."""

import lightning as L
import pytest
import torch
from joined_batches import BATCH, SITES, ResNet, assert_is_pooled, fit_plain, fit_shared, skewed_sites
from plain_gossip import QUIET, Classifier, Shards, default_gossip, images, mlp, node_states, val_loader
from torch import nn
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, DataLoader

from litflock.strategies.gossip.errors import DivergedError


def adam(parameters):
    return torch.optim.Adam(parameters, 0.01)


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        return self.layers(x) * len(x.shape)


class Counts(Classifier):
    """It has an effect, so its nodes take turns."""

    seen = 0

    def training_step(self, batch, batch_idx):
        self.seen += len(batch[0])
        return super().training_step(batch, batch_idx)


class Shrinks(Classifier):
    def on_train_batch_end(self, *_):
        for parameter in self.parameters():
            parameter.data.mul_(0.9)


class ShrinksInStep(Classifier):
    def training_step(self, batch, batch_idx):
        if batch_idx == 1:
            next(self.parameters()).data.mul_(0.9)
        return super().training_step(batch, batch_idx)


class HalvesMomentum(Classifier):
    def on_train_epoch_end(self):
        for state in self.trainer.optimizers[0].state.values():
            state["momentum_buffer"].mul_(0.5)


class HalvesGradient(Classifier):
    def on_before_optimizer_step(self, optimizer):
        for parameter in self.parameters():
            parameter.grad.mul_(0.5)


class AddsMomentumToGradient(Classifier):
    def on_before_optimizer_step(self, optimizer):
        for parameter in filter(optimizer.state.get, self.parameters()):
            parameter.grad.add_(optimizer.state[parameter]["momentum_buffer"], alpha=0.1)


class ForgetsEarlierBatches(Classifier):
    def training_step(self, batch, batch_idx):
        self.zero_grad()
        return super().training_step(batch, batch_idx)


def rows_held(strategy):
    return len(strategy._run.nodes.tensors.x)


@pytest.mark.parametrize("fuse", ["auto", False])
@pytest.mark.parametrize("network", [mlp, Untraceable, ResNet])
@pytest.mark.parametrize("kind", [Classifier, Counts, HalvesGradient, ForgetsEarlierBatches])
def test_one_set_of_weights_is_enough(kind, network, fuse):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "max_epochs": 1}
    assert rows_held(assert_is_pooled(lambda: kind(network), {"fuse": fuse}, **options)) == 1


@pytest.mark.parametrize("network", [mlp, ResNet])
@pytest.mark.parametrize("kind", [Shrinks, ShrinksInStep, HalvesMomentum, AddsMomentumToGradient])
def test_a_write_in_each_nodes_turn_happens_once_to_the_model(kind, network):
    assert rows_held(assert_is_pooled(lambda: kind(network))) == SITES


@pytest.mark.parametrize("kind", [Classifier, Shrinks, Counts])
def test_a_resume_gives_the_same_bits(kind, tmp_path):
    whole = fit_shared(kind(mlp, adam), max_epochs=3)
    fit_shared(kind(mlp, adam), max_epochs=1).save_checkpoint(tmp_path / "first.ckpt")
    resumed = fit_shared(kind(mlp, adam), max_epochs=3, ckpt_path=tmp_path / "first.ckpt")
    torch.testing.assert_close(node_states(resumed), node_states(whole), rtol=0, atol=0)
    assert rows_held(resumed.strategy) == rows_held(whole.strategy)


@pytest.mark.parametrize("fuse", ["auto", False])
@pytest.mark.parametrize("kind", [Classifier, Counts])
@pytest.mark.parametrize("network", [mlp, Untraceable])
def test_sites_count_by_their_samples(network, kind, fuse):
    small, large = skewed_sites([BATCH, BATCH])
    plain = fit_plain(kind(network), [small, large, large], max_epochs=-1, max_steps=3)
    sites = [small, ConcatDataset([large, large])]
    ours = fit_shared(kind(network), sites, strategy={"fuse": fuse}, max_epochs=-1, max_steps=3)
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-9)


def test_the_optimizer_steps_once_and_a_checkpoint_holds_one_model(tmp_path):
    steps = []

    def counted(parameters):
        optimizer = adam(parameters)
        optimizer.register_step_post_hook(lambda *_: steps.append(None))
        return optimizer

    def wide():
        return nn.Sequential(nn.Flatten(), nn.Linear(36, 2000), nn.Linear(2000, 3))

    sizes = []
    for nodes in 2, 20:
        trainer = fit_shared(Classifier(wide, counted), skewed_sites([BATCH] * nodes), max_epochs=3)
        trainer.save_checkpoint(path := tmp_path / f"{nodes}.ckpt")
        sizes.append(path.stat().st_size)
    assert len(steps) == 2 * 3
    assert sizes[1] < 1.02 * sizes[0]


@pytest.mark.parametrize("network", [mlp, ResNet])
def test_validation_calls_the_network_once_for_all_nodes(network, monkeypatch):
    class Collects(Classifier):
        def on_validation_start(self):
            self.outputs = []

        def validation_step(self, batch, batch_idx):
            self.outputs.append(self(batch[0]))
            self.log("val_loss", F.cross_entropy(self.outputs[-1], batch[1]))

    rows = []
    linear = F.linear
    module = Collects(network)
    trainer = fit_shared(module, val=val_loader(), max_epochs=1)
    monkeypatch.setattr(F, "linear", lambda x, w, b: rows.append(len(x) * (len(w) == 3)) or linear(x, w, b))
    (logged,) = trainer.validate(module, loader := DataLoader(images(50, 1), 10), verbose=False)
    monkeypatch.undo()
    # One batch is run once more, to see whether the network has effects.
    assert sum(rows) == 50 + 10
    x, y = loader.dataset.tensors
    assert logged["val_loss_max"] == pytest.approx(F.cross_entropy(module.eval()(x), y).item())
    for outputs in trainer.strategy.map_nodes(lambda each: torch.cat(each.outputs)):
        torch.testing.assert_close(outputs, module(x))


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_a_buffer_that_is_each_nodes_own_is_not_taken_from_the_first(norm):
    class Offset(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Flatten(), norm(36), nn.Linear(36, 3))
            self.register_buffer("offset", torch.zeros(3), persistent=False)

        def forward(self, x):
            return self.layers(x) + self.offset

    class SetsOffset(Classifier):
        def on_train_epoch_start(self):
            self.model.offset[0] = self.trainer.strategy.current_node

    joined, in_turns = (
        fit_shared(SetsOffset(Offset), val=val_loader(), strategy={"fuse": fuse}) for fuse in ("auto", False)
    )
    torch.testing.assert_close(node_states(joined), node_states(in_turns), rtol=0, atol=1e-9)
    assert joined.strategy.node_metrics["val_loss"] == pytest.approx(in_turns.strategy.node_metrics["val_loss"])
    assert len(set(joined.strategy.node_metrics["val_loss"])) == SITES


def test_a_callbacks_edit_between_steps_is_the_models():
    class Clamps(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            for parameter in module.parameters():
                parameter.data.clamp_(-0.1, 0.1).mul_(0.9)

    plain = L.Trainer(**QUIET, accelerator="cpu", max_epochs=2, callbacks=[Clamps()])
    plain.fit(Classifier(mlp), DataLoader(sites := skewed_sites([BATCH])[0], BATCH))
    ours = fit_shared(Classifier(mlp), [sites] * SITES, callbacks=[Clamps()])
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-9)


def test_a_gradient_that_is_not_finite_is_traced_to_its_site():
    sites = skewed_sites()
    sites[2].tensors[0].fill_(torch.nan)
    with pytest.raises(DivergedError, match="gradient of node 2 at step 0"):
        default_gossip(Classifier(mlp), DataLoader(Shards(sites), BATCH), strategy={"nodes": SITES})
