import math
import pickle
from functools import partial

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from ranks import run_ranks
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import GoogLeNetOutputs, InceptionOutputs

from litflock.common.errors import UsageError
from litflock.datamodules import SyntheticDataModule
from litflock.lit_models import ImageClassifier, LitLeNet, LitMobileNet, LitResNet, LitVGG
from litflock.lit_models.optimizers import OPTIMIZERS

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def trainer(**options):
    return Trainer(**{**QUIET, "enable_checkpointing": False, "num_sanity_val_steps": 0, **options})


def linear():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 10))


def tiny_data(**options):
    return SyntheticDataModule(**{"image_size": 4, "train_size": 16, "val_size": 8, "batch_size": 4, **options})


def logits_as_images(count, classes, seed):
    generator = torch.Generator().manual_seed(seed)
    # The last class never occurs.
    return torch.randn(count, classes, generator=generator), torch.randint(classes - 1, (count,), generator=generator)


@pytest.mark.parametrize("classes", [3, 5, 12])
@pytest.mark.parametrize(("stage", "area"), [("validate", "val"), ("test", "test")])
def test_evaluation_matches_a_plain_count(stage, area, classes):
    module = ImageClassifier(nn.Identity())
    for seed in range(2):
        logits, targets = logits_as_images(101, classes, seed)
        (found,) = getattr(trainer(), stage)(module, DataLoader(TensorDataset(logits, targets), 32), verbose=False)
        places = (logits > logits.gather(1, targets[:, None])).sum(1)
        expected = {"loss": F.cross_entropy(logits, targets), "acc": places < 1, "acc_top5": places < 5}
        assert found == pytest.approx({f"{area}/{key}": value.float().mean().item() for key, value in expected.items()})
        per_class = [(places[targets == label] == 0).float().mean().item() for label in range(classes)]
        assert module.class_accuracy == pytest.approx(per_class, nan_ok=True)
        assert math.isnan(module.class_accuracy[-1])


def test_several_validation_loaders_are_scored_apart():
    sets = [logits_as_images(50, 4, seed) for seed in range(2)]
    run = trainer()
    run.validate(ImageClassifier(nn.Identity()), [DataLoader(TensorDataset(*pair), 16) for pair in sets], verbose=False)
    for index, (logits, targets) in enumerate(sets):
        assert run.callback_metrics[f"val/acc/dataloader_idx_{index}"] == (logits.argmax(1) == targets).sum() / 50


def validate_on(devices):
    # Of 3 processes the first has 33 images, so one batch more than the others.
    module, data = ImageClassifier(linear()), tiny_data(val_size=97, eval_batch_size=16)
    run = trainer(devices=devices, strategy="ddp" if devices > 1 else "auto", max_steps=2)
    (scores,) = run.validate(module, data, verbose=False)
    per_class = module.class_accuracy
    run.fit(module, data)
    return scores, per_class, sum(len(logits) for logits in run.predict(module, data))


def test_three_processes_give_exactly_one_processs_accuracy():
    alone, per_class, _ = validate_on(1)
    ranks = run_ranks(validate_on, 3, 3)
    assert 0 < alone["val/acc"] < alone["val/acc_top5"] < 1
    for scores, classes, _ in ranks:
        assert (scores["val/acc"], scores["val/acc_top5"], classes) == (
            alone["val/acc"],
            alone["val/acc_top5"],
            per_class,
        )
        assert scores["val/loss"] == pytest.approx(alone["val/loss"])
    assert sum(predicted for *_, predicted in ranks) == 97


class SquaredError(ImageClassifier):
    def loss(self, outputs, targets):
        return F.mse_loss(outputs, F.one_hot(targets, 10).float())


@pytest.mark.parametrize("kind", [ImageClassifier, partial(ImageClassifier, label_smoothing=0.1), SquaredError])
def test_the_stacked_step_equals_each_nodes_own(kind):
    module, logged = kind(nn.Identity()), {}
    module.log = lambda key, value, **_: logged.update({key: value})
    outputs, targets = torch.randn(3, 8, 10, requires_grad=True), torch.randint(10, (3, 8))
    losses, logs = module.stacked_training_step(outputs, targets)
    for node in range(3):
        loss = module.training_step((outputs[node], targets[node]), 0)
        torch.testing.assert_close(losses[node], loss)
        torch.testing.assert_close(*(torch.autograd.grad(x, outputs, retain_graph=True) for x in (losses[node], loss)))
        torch.testing.assert_close({k + end: v[node] for k, v in logs.items() for end in ("", "_epoch")}, logged)


def test_auxiliary_outputs_count_in_the_loss():
    module, (main, first, second), targets = LitLeNet(), torch.randn(3, 4, 10), torch.arange(4)
    plain = [F.cross_entropy(logits, targets) for logits in (main, first, second)]
    torch.testing.assert_close(module.loss(InceptionOutputs(main, first), targets), plain[0] + 0.4 * plain[1])
    expected = plain[0] + 0.3 * (plain[1] + plain[2])
    torch.testing.assert_close(module.loss(GoogLeNetOutputs(main, first, second), targets), expected)


def test_googlenet_trains_its_auxiliary_heads():
    module = ImageClassifier("googlenet", 10, image_size=32, network_kwargs={"init_weights": False})
    before = module.network.aux1.fc2.bias.clone()
    run = trainer(max_epochs=1)
    run.fit(module, tiny_data(image_size=32, channels=3, train_size=4, val_size=2))
    assert not torch.equal(module.network.aux1.fc2.bias, before)
    assert run.callback_metrics["val/loss"].isfinite()


def test_training_figures_reach_the_logger_without_a_validation_loader(tmp_path):
    run = trainer(max_epochs=1, log_every_n_steps=1, logger=CSVLogger(tmp_path))
    run.fit(ImageClassifier(linear()), tiny_data().train_dataloader())
    columns = next(tmp_path.rglob("metrics.csv")).read_text().splitlines()[0].split(",")
    assert set(columns) == {"epoch", "step", "train/loss", "train/acc", "train/loss_epoch", "train/acc_epoch"}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_lowers_the_loss(name):
    module, data = ImageClassifier(linear(), optimizer=name), tiny_data()
    batch = data.train_dataset.__getitems__(range(16))
    before = F.cross_entropy(module(batch.images), batch.labels)
    run = trainer(max_epochs=2, limit_val_batches=0)
    run.fit(module, data)
    assert F.cross_entropy(module(batch.images), batch.labels) < before
    (optimizer,) = run.optimizers
    assert type(optimizer).__name__.lower() == name.replace("nesterov", "sgd")
    assert optimizer.defaults.get("nesterov", False) == (name == "nesterov")
    assert optimizer.defaults.get("momentum", 0.9) == 0.9


def test_the_families_usual_weight_decay():
    with torch.device("meta"):
        modules = [LitLeNet(), LitResNet(20), LitResNet(18), LitVGG(image_size=32), LitResNet(20, weight_decay=0)]
    assert [module.configure_optimizers().defaults["weight_decay"] for module in modules] == [0, 5e-4, 1e-4, 5e-4, 0]


class Rates(Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen.append(optimizer.param_groups[0]["lr"])


def rates(settings, ckpt_path=None, **options):
    module, record = ImageClassifier(linear(), **settings), Rates()
    trainer(callbacks=[record, *options.pop("callbacks", [])], limit_val_batches=0, **options).fit(
        module, tiny_data(constant=True), ckpt_path=ckpt_path, weights_only=True
    )
    return record.seen, module


@pytest.mark.parametrize(
    ("settings", "options", "factors"),
    [
        ({}, {"max_epochs": 1}, [1] * 4),
        ({"schedule": "steps"}, {"max_epochs": 2}, [1] * 4 + [0.1] * 2 + [0.01] * 2),
        ({"schedule": "steps"}, {"max_epochs": 2, "accumulate_grad_batches": 2}, [1, 1, 0.1, 0.01]),
        ({"schedule": "steps", "warmup": 0.25}, {"max_steps": 8}, [0.5, 1, 1, 1, 0.1, 0.1, 0.01, 0.01]),
        ({"schedule": "cosine", "warmup": 0.4}, {"max_steps": 5}, [0.5, 1, 1, 0.75, 0.25]),
        ({"warmup_epochs": 1}, {"max_steps": 6}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"schedule": "imagenet"}, {"max_steps": 122, "limit_train_batches": 2}, [1] * 60 + [0.1] * 60 + [0.01] * 2),
        ({"schedule": partial(torch.optim.lr_scheduler.StepLR, step_size=1)}, {"max_epochs": 2}, [1] * 4 + [0.1] * 4),
    ],
)
def test_schedules(settings, options, factors):
    assert rates({"lr": 0.1, **settings}, **options)[0] == pytest.approx([0.1 * factor for factor in factors])


class SaveAfterFirstEpoch(Callback):
    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 0:
            trainer.save_checkpoint("first.ckpt")


@pytest.mark.parametrize("schedule", ["steps", "cosine"])
def test_a_resume_continues_the_schedule_exactly(schedule):
    settings = {"schedule": schedule, "warmup": 0.5}
    whole, uninterrupted = rates(settings, max_epochs=3, callbacks=[SaveAfterFirstEpoch()])
    rest, resumed = rates(settings, "first.ckpt", max_epochs=3)
    assert rest == whole[4:]
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def test_a_schedule_for_an_endless_run_is_refused():
    with pytest.raises(UsageError, match="must know the run's length"):
        rates({"schedule": "cosine"}, max_epochs=-1)


def test_own_network_optimizer_and_scheduler_leave_no_code_in_the_checkpoint():
    module = ImageClassifier(
        linear(),
        num_classes=np.int64(10),
        optimizer=lambda parameters: torch.optim.RMSprop(parameters),
        schedule=torch.optim.lr_scheduler.ReduceLROnPlateau,
    )
    run = trainer(max_epochs=1)
    run.fit(module, tiny_data())
    run.save_checkpoint("own.ckpt")
    loaded = ImageClassifier.load_from_checkpoint("own.ckpt", network=linear(), weights_only=True)
    torch.testing.assert_close(loaded.state_dict(), module.state_dict())
    with pytest.raises(UsageError, match=r"load_from_checkpoint\(path, network=...\)"):
        ImageClassifier.load_from_checkpoint("own.ckpt")


class Subclass(ImageClassifier):
    def __init__(self, classes=3):
        super().__init__("lenet5", classes)


@pytest.mark.parametrize(
    "make", [partial(ImageClassifier, "resnet8", 3, norm="group"), partial(LitLeNet, 3, lr=np.float64(0.1)), Subclass]
)
def test_a_named_network_reloads_without_arguments_and_pickles(make):
    module, run = pickle.loads(pickle.dumps(make())), trainer()
    run.strategy.connect(module)
    run.save_checkpoint("named.ckpt")
    loaded = type(module).load_from_checkpoint("named.ckpt", weights_only=True)
    torch.testing.assert_close(loaded.state_dict(), module.state_dict())


@pytest.mark.parametrize(
    ("family", "name"),
    [(LitLeNet, "lenet5"), (partial(LitResNet, 8), "resnet8"), (partial(LitVGG, slim=True), "vgg11-slim")],
)
def test_a_family_and_the_classifier_load_each_others_checkpoints(family, name):
    named = family()
    for saved, kind in ((ImageClassifier(name), type(named)), (named, ImageClassifier)):
        run = trainer()
        run.strategy.connect(saved)
        run.save_checkpoint("saved.ckpt")
        torch.testing.assert_close(kind.load_from_checkpoint("saved.ckpt").state_dict(), saved.state_dict())
    with pytest.raises(UsageError, match="is no mobilenet"):
        LitMobileNet.load_from_checkpoint("saved.ckpt")


class Interrupt(Callback):
    def on_validation_batch_end(self, *_):
        raise InterruptedError


def test_an_interrupted_evaluation_does_not_count_in_the_next():
    module, data = ImageClassifier(linear()), tiny_data(val_size=30, eval_batch_size=4)
    before = trainer().validate(module, data, verbose=False)
    with pytest.raises(InterruptedError):
        trainer(callbacks=Interrupt()).validate(module, data, verbose=False)
    assert trainer().validate(module, data, verbose=False) == before


ADAM = {"class_path": "torch.optim.Adam", "init_args": {"lr": 0.003}}
STEP_LR = {"class_path": "torch.optim.lr_scheduler.StepLR", "init_args": {"step_size": 3}}


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (ImageClassifier, {"network": "resnet8", "in_channels": 1, "optimizer": ADAM, "schedule": STEP_LR}),
        (LitLeNet, {"lr": 0.003, "schedule": "cosine"}),
        (LitResNet, {"depth": 8, "in_channels": 1, "optimizer": "adamw", "lr": 0.003}),
        (LitVGG, {"slim": True, "in_channels": 1, "optimizer": ADAM}),
        (LitMobileNet, {"version": "v3-small", "in_channels": 1, "image_size": 28, "lr": 0.003}),
    ],
)
def test_a_users_lightning_cli_builds_trains_and_reloads(tmp_path, monkeypatch, kind, arguments):
    monkeypatch.setattr("sys.argv", ["main.py"])
    config = {"model": {"class_path": f"litflock.lit_models.{kind.__name__}", "init_args": arguments}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({**config, "trainer": {**QUIET, "max_steps": 1}}))
    cli = LightningCLI(args=["--config", "config.yaml"], run=False, save_config_callback=None)
    cli.trainer.fit(cli.model, tiny_data(image_size=28).train_dataloader())
    assert cli.trainer.optimizers[0].defaults["lr"] == 0.003
    loaded = kind.load_from_checkpoint(cli.trainer.checkpoint_callback.best_model_path, weights_only=True)
    torch.testing.assert_close(loaded.state_dict(), cli.model.state_dict())


def test_channels_last_and_compile_change_neither_results_nor_keys(monkeypatch):
    graphs, compile_with = [], torch.compile

    def record(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(compile_with, backend=record))
    trained = []
    for fast in (False, True):
        torch.manual_seed(0)
        module = pickle.loads(pickle.dumps(LitLeNet(in_channels=3, channels_last=fast, compile=fast)))
        trainer(max_steps=2).fit(module, tiny_data(image_size=28, channels=3).train_dataloader())
        assert module.network.conv2.weight.is_contiguous(memory_format=torch.channels_last) == fast == bool(graphs)
        trained.append(module.state_dict())
    torch.testing.assert_close(*trained)


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed"])
def test_other_precisions(precision):
    run = trainer(max_epochs=1, precision=precision)
    run.fit(LitResNet(8, in_channels=1, norm="evonorm-s0"), tiny_data(image_size=8))
    assert run.callback_metrics["val/loss"].isfinite()


@pytest.mark.gpu
def test_on_a_gpu_with_half_precision_channels_last_and_compile():
    run = trainer(accelerator="cuda", devices=1, max_epochs=5, precision="16-mixed")
    run.fit(LitResNet(8, in_channels=1, channels_last=True, compile=True), SyntheticDataModule())
    assert run.callback_metrics["val/acc"] > 0.9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "adamm"}, "Unknown optimizer 'adamm'"),
        ({"schedule": "linear"}, "Unknown schedule"),
        ({"lr": -1}, "lr must be"),
        ({"lr": math.nan}, "lr must be"),
        ({"optimizer": "adam", "momentum": 0.9}, "takes no momentum"),
        ({"optimizer": "nesterov", "momentum": 0}, "needs momentum"),
        ({"optimizer": torch.optim.Adam, "lr": 0.1}, "serve a named optimizer"),
        ({"warmup": 5}, "For epochs, set warmup_epochs"),
        ({"warmup": 0.1, "warmup_epochs": 1}, "Keep one"),
        ({"label_smoothing": 2}, "label_smoothing"),
        ({"pretrained": True}, "serve a named network"),
    ],
)
def test_wrong_settings_are_refused_at_once(settings, message):
    with pytest.raises(UsageError, match=message):
        ImageClassifier(linear(), **settings)
