"""With no graph, hooks, callbacks and optimizers give what they give in plain Lightning on the joined batches."""

import copy
import csv
from pathlib import Path

import lightning as L
import pytest
import torch
from drawn_modules import HABITS, Drawn
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from joined_batches import BATCH, SITES, assert_is_pooled, fit_plain, fit_shared, joined_loader, normed, skewed_sites
from lightning.pytorch.callbacks import BatchSizeFinder, LambdaCallback
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.tuner import Tuner
from plain_gossip import QUIET, Classifier, Shards, assert_close, gossip, mlp, node_states, tokens, trainer_for
from ranks import run_ranks
from torch import nn
from torch.ao import quantization
from torch.utils.data import DataLoader

from litflock.common.errors import UsageError
from litflock.strategies import GossipStrategy


def assert_is_lightnings(habits, optimizer="sgd", devices=1, fuse="auto", **options):
    sites, options = skewed_sites(), {"max_epochs": 3, "num_sanity_val_steps": 0, **options}
    plain = L.Trainer(accelerator="cpu", **QUIET, **options)
    plain.fit(Drawn(*habits, optimizer=optimizer), joined_loader(sites), joined_loader(sites))
    # In one process each site validates on its own data, and the model on all of it.
    val = DataLoader(Shards(sites), BATCH) if devices == 1 else joined_loader(sites)
    ours = fit_shared(Drawn(*habits, optimizer=optimizer), val=val, devices=devices, strategy={"fuse": fuse}, **options)
    for state in (*node_states(ours), ours.lightning_module.state_dict()):
        assert_close(dict(state), dict(plain.lightning_module.state_dict()), 1e-9)
    for key in "samples", "brightest":
        torch.testing.assert_close(ours.callback_metrics[key], plain.callback_metrics[key])
    assert ours.global_step == plain.global_step


@pytest.mark.parametrize("habit", HABITS)
def test_each_habit(habit):
    assert_is_lightnings([habit, "batch norm"])


@pytest.mark.parametrize("habits", [[], ["batch norm", "edits the gradient"]])
def test_lbfgs(habits):
    assert_is_lightnings(habits, "lbfgs")


def test_a_hook_that_changes_frozen_and_trained_weights_at_once():
    assert_is_lightnings(["swa", "freezes", "batch norm"])


def test_swa_with_no_validation():
    assert_is_pooled(lambda: Drawn("swa", "batch norm"), max_epochs=3)


def three_habits(devices):
    for habit in "finetuning", "swa", "pruning":
        assert_is_lightnings([habit, "batch norm"], devices=devices, max_epochs=3)
    assert_is_lightnings(["batch norm"], "lbfgs", devices)


@pytest.mark.slow
def test_the_same_holds_between_processes():
    run_ranks(three_habits, 2, 2)


@pytest.mark.slow
@settings(
    max_examples=25, deadline=None, derandomize=True, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
@given(
    habits=st.sets(st.sampled_from(HABITS), min_size=2, max_size=6),
    optimizer=st.sampled_from(["sgd", "adamw", "lbfgs", "polyak"]),
    fuse=st.sampled_from(["auto", False]),
    accumulate=st.sampled_from([1, 2]),
    clip=st.sampled_from([None, 0.3]),
)
def test_a_drawn_module_trains_as_in_plain_lightning(habits, optimizer, fuse, accumulate, clip):
    # What is left out fails in plain Lightning too.
    changes = habits & {"freezes", "unfreezes", "adds a group", "finetuning"}
    assume(len(changes - {"freezes"}) < 2)
    assume(not (changes & {"adds a group", "finetuning"} and habits & {"schedule", "swa"}))
    assume(not (habits & {"swa", "pruning"} and habits & {"edits the gradient", "gradient norm"}))
    assume(optimizer in ("sgd", "adamw") or not (changes or habits & {"schedule", "swa", "pruning"}))
    assert_is_lightnings(habits, optimizer, fuse=fuse, accumulate_grad_batches=accumulate, gradient_clip_val=clip)


@pytest.mark.parametrize("rule", [None, "auto:hops=1"])
@pytest.mark.parametrize("stop", [1, 2])
def test_a_resume_across_the_unfreezing_is_bit_for_bit(rule, stop):
    def fit(**options):
        strategy = {"algorithm": rule, "graph": rule and "ring"}
        return fit_shared(Drawn("finetuning", "batch norm", optimizer="adamw"), strategy=strategy, **options)

    saver = L.pytorch.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    unbroken = fit(max_epochs=4, callbacks=[saver], enable_checkpointing=True)
    assert_close(node_states(fit(max_epochs=4, ckpt_path=f"epoch={stop - 1}.ckpt")), node_states(unbroken), 0)


HOOKS = [name for name in vars(L.pytorch.core.hooks.ModelHooks) if name.startswith("on_") and "predict" not in name]
HOOKS += ["training_step", "backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping"]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_one_node_calls_the_hooks_of_training_in_lightnings_order(accumulate):
    def recording(base, names):
        def hook_for(name):
            def hook(self, *args, **kwargs):
                calls.append(f"{base.__name__}.{name}")
                return getattr(base, name)(self, *args, **kwargs)

            return hook

        return type("Recording", (base,), {name: hook_for(name) for name in names if hasattr(base, name)})

    found = []
    for strategy in "auto", GossipStrategy(1):
        calls, callback = [], recording(L.Callback, HOOKS)()
        options = {"max_epochs": 2, "accumulate_grad_batches": accumulate, "callbacks": [callback], **QUIET}
        trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=1, **options)
        trainer.fit(recording(Classifier, HOOKS)(mlp), joined_loader(skewed_sites()))
        found.append(calls)
    assert found[0] == found[1] and "Classifier.on_before_zero_grad" in found[0]


def test_weights_that_change_between_the_step_and_the_backward_pass():
    class Clamping(Classifier):
        def on_before_zero_grad(self, optimizer):
            self.model[3].weight.data.clamp_(-0.2, 0.2)

    assert_is_pooled(lambda: Clamping(mlp))


def test_a_step_that_the_module_leaves_out_leaves_no_gradient_behind():
    class Skipping(Classifier):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.step(optimizer_closure) if batch_idx % 2 else optimizer_closure()

    assert_is_pooled(lambda: Skipping(mlp))


def test_the_step_of_a_precision_plugin():
    class Twice(Precision):
        def optimizer_step(self, optimizer, model, closure, **kwargs):
            super().optimizer_step(optimizer, model, closure, **kwargs)
            optimizer.step()

    assert_is_pooled(lambda: Classifier(mlp), plugins=[Twice()], gradient_clip_val=0.3)


def test_a_module_that_freezes_in_turns_inside_its_step():
    class Alternating(Drawn):
        def training_step(self, batch, batch_idx):
            self.backbone.requires_grad_(self.global_step % 2 == 0)
            self.head.requires_grad_(self.global_step % 2 == 1)
            return super().training_step(batch, batch_idx)

    assert_is_pooled(Alternating)


def test_a_callback_brings_a_new_layer_and_a_new_optimizer():
    def grow(trainer, module):
        if trainer.current_epoch == 1:
            module.head = nn.Linear(8, 3).double()
            module.head.load_state_dict(Drawn().head.state_dict())
            trainer.optimizers = [torch.optim.Adam(module.parameters(), 0.01, eps=1e-4)]

    assert_is_pooled(Drawn, callbacks=[LambdaCallback(on_train_epoch_start=grow)])


@pytest.mark.parametrize("optimizer", [torch.optim.SparseAdam, torch.optim.Adagrad])
def test_sparse_gradients(optimizer):
    def make():
        return Classifier(lambda: nn.EmbeddingBag(40, 3, sparse=True), lambda each: optimizer(each, 0.1))

    sites = [tokens(3 * BATCH, site) for site in range(SITES)]
    for site, each in enumerate(sites):
        each.tensors[0].mul_(site + 2)
    ours, plain = fit_shared(make(), sites).lightning_module, fit_plain(make(), sites).lightning_module
    assert_close(ours.state_dict(), plain.state_dict(), 1e-9)
    assert ours.model.sparse


def test_lazy_layers():
    class Counting(Classifier):
        steps = 0

        def training_step(self, batch, batch_idx):
            self.steps += 1
            return super().training_step(batch, batch_idx) / self.steps

    def make():
        layers = nn.Flatten(), nn.LazyLinear(8, bias=False), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(3)
        return Counting(lambda: nn.Sequential(*layers))

    # A loader draws from the global generator, so the two runs would start from other weights.
    start = LambdaCallback(on_train_start=lambda trainer, module: states.append(copy.deepcopy(module.state_dict())))
    states, plain = [], make()
    ours = fit_shared(make(), callbacks=[start])
    plain.load_state_dict(states[0])
    assert_close(ours.lightning_module.state_dict(), fit_plain(plain).lightning_module.state_dict(), 1e-9)
    ours.save_checkpoint("last.ckpt")
    assert fit_shared(make(), max_epochs=3, ckpt_path="last.ckpt").global_step == 9


def test_sync_batch_norm():
    assert_is_pooled(lambda: Classifier(lambda: normed(nn.SyncBatchNorm(8))))
    ours = fit_shared(Drawn("batch norm"), sync_batchnorm=True).lightning_module
    assert_close(ours.state_dict(), fit_plain(Drawn("batch norm")).lightning_module.state_dict(), 1e-9)


class Quantized(Classifier):
    def __init__(self):
        super().__init__(
            lambda: nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))
        )
        self.float()

    def forward(self, x):
        return self.model(x.float())

    def on_fit_start(self):
        quantization.fuse_modules_qat(self.model, [["0", "1", "2"]], inplace=True)
        self.model.qconfig = quantization.get_default_qat_qconfig()
        quantization.prepare_qat(self.model, inplace=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)


def test_quantization_aware_training():
    """Nodes observe their own activations, so only equal batches can give exactly the pooled ranges."""
    sites = [skewed_sites()[1]] * SITES
    ours, plain = fit_shared(Quantized(), sites), fit_plain(Quantized(), sites).lightning_module
    for state in node_states(ours):
        torch.testing.assert_close(dict(state), dict(plain.state_dict()), rtol=1e-3, atol=1e-4)
    first, *others = node_states(fit_shared(Quantized()))
    assert all(torch.equal(first[name], each[name]) for each in others for name in first)


class Tunable(Classifier):
    validation_step = None

    def __init__(self):
        super().__init__(mlp)
        self.lr, self.batch_size = 0.1, 1

    def train_dataloader(self):
        return DataLoader(Shards(skewed_sites()), self.batch_size)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)


def test_the_search_for_a_rate_finds_lightnings_and_leaves_no_trace():
    plain, ours = Tunable(), Tunable()
    trainers = (
        L.Trainer(max_epochs=2, **QUIET),
        L.Trainer(strategy=GossipStrategy(SITES), devices=1, max_epochs=2, **QUIET),
    )
    loaders, results = (joined_loader(skewed_sites()), DataLoader(Shards(skewed_sites()), BATCH)), []
    for trainer, module, loader in zip(trainers, (plain, ours), loaders, strict=True):
        trainer.fit_loop.max_epochs = 20
        results.append(Tuner(trainer).lr_find(module, loader, min_lr=1e-4, num_training=25).results["loss"])
        assert_close(module.state_dict(), Tunable().state_dict(), 0)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module, loader)
    assert results[1] == pytest.approx(results[0]) and ours.lr == plain.lr != 0.1
    assert_close(ours.state_dict(), plain.state_dict(), 1e-9)


def test_the_search_for_a_batch_size_is_followed_by_a_run_at_that_size():
    searched, direct = Tunable(), Tunable()
    strategy = {"nodes": SITES, "algorithm": None, "graph": None}
    trainer_for(strategy=strategy, callbacks=[BatchSizeFinder(max_trials=2)]).fit(searched)
    direct.batch_size = searched.batch_size
    trainer_for(strategy=strategy).fit(direct)
    assert searched.batch_size > 1
    assert_close(searched.state_dict(), direct.state_dict(), 0)


@pytest.mark.parametrize(("habit", "optimizer"), [("swa", "sgd"), ("pruning", "sgd"), ("", "lbfgs")])
def test_what_needs_one_model_is_refused_under_gossip_with_what_to_use(habit, optimizer):
    with pytest.raises(UsageError, match=r"needs one model.*Name no rule and no graph, or use"):
        gossip(Drawn(habit, optimizer=optimizer))


def test_a_logger_gets_an_evaluations_rows_in_lightnings_order():
    class Stepwise(Classifier):
        def validation_step(self, batch, batch_idx):
            self.log("index", float(batch_idx), on_step=True, on_epoch=True)

    def rows(strategy):
        logger = L.pytorch.loggers.CSVLogger(".")
        trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=1, **{**QUIET, "logger": logger})
        trainer.validate(Stepwise(), joined_loader(skewed_sites()), verbose=False)
        with Path(logger.log_dir, "metrics.csv").open() as file:
            return [(row["step"], row["index_step"], row["index_epoch"]) for row in csv.DictReader(file)]

    assert rows(GossipStrategy(nodes=2)) == rows("auto")
