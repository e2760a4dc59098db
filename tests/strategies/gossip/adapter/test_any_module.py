"""One test per row of the table of modules and optimizers in docs/modules.md."""

import copy
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from plain_gossip import (
    NODES,
    Classifier,
    PlainGossip,
    assert_close,
    gossip,
    mlp,
    node_states,
    ring,
    train_loader,
    val_loader,
)
from ranks import run_ranks
from torch import nn, optim
from torch.nn import functional as F

from litflock.common.errors import UsageError

both_paths = pytest.mark.parametrize("fuse", [False, True])


def assert_matches_plain(module, fuse="auto", accumulate=1, clip=None):
    plain = PlainGossip(module, accumulate=accumulate, clip=clip).run()
    trainer = gossip(module, strategy={"fuse": fuse}, accumulate_grad_batches=accumulate, gradient_clip_val=clip)
    assert_close(node_states(trainer), plain.states)
    assert_close(module.state_dict(), plain.average)
    return trainer


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.unused = nn.Linear(36, 8).requires_grad_(False), nn.Linear(2, 2)
        self.first, self.second, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.head(self.second(self.first(self.frozen(x.flatten(1))).tanh()))


@both_paths
def test_tied_frozen_and_unused_parameters(fuse):
    module = Classifier(Awkward)
    frozen = module.model.frozen.weight.clone()
    trainer = assert_matches_plain(module, fuse)
    assert torch.equal(module.model.frozen.weight, frozen)
    assert module.model.second.weight is module.model.first.weight
    trained = sum(p.numel() for p in module.parameters() if p.requires_grad)
    assert trainer.strategy.bytes_sent[0] == 6 * 2 * 8 * trained


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([nn.Linear(36, 3), nn.Linear(36, 3)])

    def forward(self, x):
        return self.heads[int(x.sum() > 0)](x.flatten(1))


def test_parameters_that_only_some_nodes_use():
    assert_matches_plain(Classifier(Branching, partial(optim.Adam, lr=0.01)))


def test_a_step_that_some_nodes_skip():
    class Skipping(Classifier):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return None if batch_idx == 1 and batch[0].sum() > 0 else loss

    assert_matches_plain(Skipping(mlp, partial(optim.Adam, lr=0.01)))


def test_several_parameter_groups():
    def grouped(parameters):
        first, *rest = parameters
        return optim.SGD([{"params": [first], "lr": 0.3}, {"params": rest, "weight_decay": 0.1}], 0.05, momentum=0.5)

    assert_matches_plain(Classifier(optimizer=grouped))


TORCH_OPTIMIZERS = sorted(
    name
    for name, cls in vars(optim).items()
    if isinstance(cls, type) and issubclass(cls, optim.Optimizer) and name not in ("Optimizer", "LBFGS", "SparseAdam")
)


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_any_torch_optimizer(name):
    def network():
        return nn.Sequential(nn.Flatten(), nn.Linear(36, 8, bias=False), nn.Tanh(), nn.Linear(8, 3, bias=False))

    assert_matches_plain(Classifier(network, partial(getattr(optim, name), lr=0.01)), fuse=False)


def test_a_step_scheduler():
    def scheduled(parameters):
        optimizer = optim.SGD(parameters, 0.1, momentum=0.9)
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=7)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    assert_matches_plain(Classifier(optimizer=scheduled))
    assert_matches_plain(Classifier(Branching, scheduled))


def train_on_plateau(devices):
    def scheduled(parameters):
        optimizer = optim.SGD(parameters, 0.1)
        scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "loss", "interval": "step"}}

    trainer = gossip(Classifier(optimizer=scheduled), devices=devices)
    return trainer.optimizers[0].param_groups[0]["lr"], node_states(trainer)


def test_a_plateau_scheduler_follows_the_mean_over_all_nodes():
    plain = PlainGossip(Classifier(optimizer=partial(optim.SGD, lr=0.1)))
    plateaus = [optim.lr_scheduler.ReduceLROnPlateau(each, patience=0, factor=0.5) for each in plain.optimizers]
    mix = plain.mix
    plain.mix = lambda: (mix(), [p.step(sum(log["loss"][-1] for log in plain.logged) / NODES) for p in plateaus])
    plain.run()
    for lr, states in [train_on_plateau(1), *run_ranks(train_on_plateau, 2, 2)]:
        assert lr == plain.optimizers[0].param_groups[0]["lr"] < 0.1
        assert_close(states, plain.states)


@both_paths
def test_gradient_accumulation_and_clipping(fuse):
    assert_matches_plain(Classifier(), fuse, accumulate=2, clip=0.2)


class Single(Classifier):
    def __init__(self):
        super().__init__(mlp)
        self.float()
        self.dtypes = set()

    def training_step(self, batch, batch_idx):
        logits = self(batch[0].float())
        self.dtypes.add(logits.dtype)
        return F.cross_entropy(logits.float(), batch[1])


@both_paths
def test_bf16_mixed(fuse):
    module = Single()
    trainer = gossip(module, precision="bf16-mixed", strategy={"fuse": fuse})
    assert module.dtypes == {torch.bfloat16}
    assert_close(node_states(trainer), PlainGossip(Single()).run().states, 0.02)


def test_16_mixed_skips_only_the_node_that_overflows_and_that_node_still_mixes():
    class Overflowing(Single):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1e30 if self.trainer.strategy.current_node == 2 else 1)

    class SkipsNode2(PlainGossip):
        def step(self, node, index, steps):
            if node != 2:
                super().step(node, index, steps)

    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=128.0))
    trainer = gossip(Overflowing(), plugins=[plugin])
    assert_close(node_states(trainer), SkipsNode2(Single()).run().states, 0.003)
    assert trainer.strategy.map_nodes(lambda _: plugin.scaler.get_scale()) == [128, 128, 2, 128, 128]


class TwoPlayers(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.maker, self.critic = nn.Linear(36, 36).double(), nn.Linear(36, 1).double()

    def training_step(self, batch, batch_idx):
        self.play(batch, self.optimizers(), self.lr_schedulers(), self.manual_backward, self.global_step)

    def play(self, batch, optimizers, scheduler, backward, global_step):
        real = batch[0].flatten(1)
        for sign, optimizer in zip((1, -1), optimizers, strict=True):
            optimizer.zero_grad()
            fake = self.maker(torch.randn_like(real))
            backward(sign * (self.critic(real) - self.critic(fake)).tanh().mean() / (1 + global_step))
            optimizer.step()
        scheduler.step()

    def configure_optimizers(self):
        maker, critic = optim.Adam(self.maker.parameters(), 0.01), optim.SGD(self.critic.parameters(), 0.1, 0.5)
        return [maker, critic], [optim.lr_scheduler.ExponentialLR(critic, 0.5)]


def train_two_players(devices, **options):
    trainer = gossip(TwoPlayers(), devices=devices, **options)
    return trainer.global_step, node_states(trainer)


def test_manual_optimization_with_several_optimizers():
    class Plain(PlainGossip):
        def step(self, node, index, steps):
            optimizers, (scheduler,) = self.optimizers[node]
            batch = self.batches[node][index]
            self.models[node].play(batch, optimizers, scheduler, torch.Tensor.backward, 2 * self.seen)

    plain = Plain(TwoPlayers()).run()
    gossip(TwoPlayers(), max_epochs=1).save_checkpoint("half.ckpt")
    resumed = train_two_players(1, ckpt_path="half.ckpt")
    for steps, states in [train_two_players(1), resumed, *run_ranks(train_two_players, 2, 2)]:
        assert steps == 12
        assert_close(states, plain.states)


def test_a_teacher_and_weights_that_the_module_updates_by_hand():
    class WithTeacher(Classifier):
        def __init__(self):
            super().__init__(mlp)
            self.teacher = copy.deepcopy(self.model).requires_grad_(False)
            self.register_buffer("centre", torch.zeros(3, dtype=torch.float64))
            self.register_buffer("mask", torch.tensor([0, -torch.inf], dtype=torch.float64))

        def training_step(self, batch, batch_idx):
            logits = self(batch[0])
            self.centre = 0.9 * self.centre + 0.1 * logits.detach().mean(0)
            return F.cross_entropy(logits - self.centre, batch[1]) + F.mse_loss(logits, self.teacher(batch[0]))

        def on_train_batch_end(self, outputs, batch, batch_idx):
            for student, teacher in zip(self.model.parameters(), self.teacher.parameters(), strict=True):
                teacher.data = 0.5 * teacher.data + 0.5 * student.data
                student.data.clamp_(-0.2, 0.2)

    assert_matches_plain(WithTeacher())


def test_plain_attributes_and_epoch_hooks_are_per_node():
    class Collecting(Classifier):
        def on_train_start(self):
            self.steps = 0

        def on_validation_epoch_start(self):
            self.losses = []

        def training_step(self, batch, batch_idx):
            self.steps += 1
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.losses.append(F.cross_entropy(self(batch[0].mul_(1)), batch[1], reduction="sum"))
            super().validation_step(batch, batch_idx)
            batch[0].zero_()

        def on_validation_epoch_end(self):
            self.log("by_hand", torch.stack(self.losses).sum() / 10)

    module = Collecting()
    strategy = gossip(module, val=val_loader()).strategy
    assert strategy.node_metrics["by_hand"] == pytest.approx(strategy.node_metrics["val_loss"])
    assert len(set(strategy.node_metrics["by_hand"])) == NODES
    assert strategy.map_nodes(lambda each: (each.steps, len(each.losses))) == [(6, 2)] * NODES
    assert module.steps == 6
    assert not {"log", "forward", "on_train_batch_end"} & vars(module).keys()


def test_mixing_buffers():
    class Plain(PlainGossip):
        def mix(self):
            super().mix()
            for name in ("running_mean", "running_var"):
                rows = ring(NODES) @ torch.stack([getattr(model.model[1], name) for model in self.models])
                for model, row in zip(self.models, rows, strict=True):
                    getattr(model.model[1], name).copy_(row)

    assert_close(node_states(gossip(Classifier(), strategy={"mix_buffers": True})), Plain(Classifier()).run().states)


class WithIterator(Classifier):
    def training_step(self, dataloader_iter):
        pass


class Unfreezing(Classifier):
    def on_train_epoch_start(self):
        self.requires_grad_(True)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: Classifier(optimizer=optim.LBFGS), {}, "LBFGS needs one model"),
        (lambda: Classifier(optimizer=optim.SparseAdam), {}, "SparseAdam needs one model"),
        (lambda: Classifier(lambda: nn.SyncBatchNorm(3)), {}, "use BatchNorm"),
        (Classifier, {"sync_batchnorm": True}, "sync_batchnorm"),
        (WithIterator, {}, "dataloader_iter"),
        (lambda: Unfreezing(Awkward), {"strategy": {"faults": "nodes=1,start=2"}}, "Other parameters are trained"),
        (TwoPlayers, {"strategy": {"algorithm": "gut"}}, "manual optimization"),
    ],
)
def test_what_cannot_be_done_right_is_refused(make, options, message):
    with pytest.raises(UsageError, match=message):
        gossip(make(), train_loader(), **options)
