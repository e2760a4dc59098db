"""Every piece under both of Lightning's names. Each job has a process of its own, since an import cannot be undone."""

import ast
import importlib
import os
import subprocess
import sys
from pathlib import Path

import either_package
import lightning.pytorch as L
import pytest
import torch
from either_package import QUIET, network, samples, users_data, users_module
from ranks import run_alone, run_ranks

from litflock.callbacks import EnergyMonitor, IdleHarvester, LatencyProfiler, PowerLimitOptimizer, ProfilerWindow
from litflock.common import lightning as portable
from litflock.common.checkpoints import AtomicCheckpointIO
from litflock.common.errors import UsageError
from litflock.datamodules import DirichletDataModule, NodeDataModule, SyntheticDataModule
from litflock.lit_models import ImageClassifier, LitLeNet
from litflock.strategies import BalancedDDPStrategy, BurstParallelStrategy, GossipStrategy

ROOT = Path(__file__).parents[2]
NAMES = ("pytorch_lightning", "lightning.pytorch")


def outcome(trainer):
    figures = {key: value for key, value in trainer.callback_metrics.items() if key.startswith(("val/", "test/"))}
    return {**trainer.lightning_module.state_dict(), **figures, "steps": torch.tensor(trainer.global_step)}


def assert_same(by_package):
    first, second = by_package
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def train_on_one_process(package):
    found, folder = {}, package.__name__
    callbacks = package.callbacks

    def fit(module, data, **options):
        package.seed_everything(0, verbose=False)
        trainer = package.Trainer(devices=1, default_root_dir=folder, **{**QUIET, "logger": False, **options})
        trainer.fit(module, data, ckpt_path=options.get("max_epochs") and saver.last_model_path)
        return trainer

    def gossip():
        saver = callbacks.ModelCheckpoint(f"{folder}/gossip", monitor="val/loss", save_last=True)
        own = [saver, callbacks.EarlyStopping("val/loss"), callbacks.WeightAveraging()]
        return saver, {"strategy": GossipStrategy(4), "callbacks": own}

    saver, options = gossip()
    skewed = DirichletDataModule(users_data(package), nodes=4, alpha=0.5)
    trainer = fit(users_module(package), skewed, logger=package.loggers.CSVLogger(folder), **options)
    assert trainer.strategy.map_nodes(lambda module: module.batches) == [4] * 4
    assert "val/loss" in Path(trainer.logger.log_dir, "metrics.csv").read_text()
    found["their module under gossip"] = outcome(trainer)
    found["resumed"] = outcome(fit(users_module(package), skewed, max_epochs=3, **gossip()[1]))

    sites = NodeDataModule([samples()] * 2, batch_size=8)
    halves = package.plugins.MixedPrecision("bf16-mixed", "cpu")
    trainer = fit(ImageClassifier(network()), sites, strategy=GossipStrategy(2), plugins=[halves])
    found["our module under gossip"] = outcome(trainer)
    assert isinstance(fit(users_module(package), users_data(package), strategy="gossip").strategy, GossipStrategy)

    package.seed_everything(0, verbose=False)
    profiler, window = LatencyProfiler(0, verbose=False), ProfilerWindow(1, 1, dirpath=folder)
    ours = {"callbacks": [profiler, window, EnergyMonitor(), PowerLimitOptimizer()], "plugins": [AtomicCheckpointIO()]}
    images = SyntheticDataModule(train_size=16, batch_size=8)
    trainer = fit(LitLeNet(lr=0.01), images, logger=package.loggers.CSVLogger(folder), limit_val_batches=1, **ours)
    assert profiler.reports["train"]["steps"] == 4 and window.trace_path.exists()
    assert "!!python" not in Path(trainer.logger.log_dir, "hparams.yaml").read_text()
    found["our pieces alone"] = outcome(trainer)
    found["loaded"] = dict(LitLeNet.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).state_dict())

    with pytest.raises(UsageError, match="StochasticWeightAveraging"):
        averaging = [callbacks.StochasticWeightAveraging(0.1)]
        fit(users_module(package), skewed, strategy=GossipStrategy(4, "ring", "dsgd"), callbacks=averaging)
    return found


def test_on_one_process_both_trainers_give_the_same(tmp_path):
    def job():
        os.chdir(tmp_path)
        return [train_on_one_process(importlib.import_module(name)) for name in NAMES]

    assert_same(run_alone(job))


def test_on_two_ranks_both_trainers_give_the_same(tmp_path):
    def train(package, strategy):
        profiler = LatencyProfiler(0, verbose=False)
        harvester = IdleHarvester(users_module(package), users_data(package), dirpath=tmp_path)
        options = {"logger": False, "enable_checkpointing": False, "gradient_clip_val": 0.1, **QUIET}
        package.seed_everything(0, verbose=False)
        trainer = package.Trainer(strategy=strategy, devices=2, callbacks=[profiler, harvester], **options)
        trainer.fit(users_module(package), users_data(package))
        assert profiler.reports["train"]["phases"]["communication"]["mean_ms"] > 0
        assert not profiler.reports["train"]["waits_are_hidden"]
        return outcome(trainer)

    def job():
        os.chdir(tmp_path)
        return [
            [
                train(importlib.import_module(name), strategy)
                for strategy in ("ddp", BalancedDDPStrategy([3, 1]), BurstParallelStrategy(widths=[2, 1]), "gossip")
            ]
            for name in NAMES
        ]

    for by_package in run_ranks(job, 2):
        assert_same(by_package)


@pytest.mark.slow
def test_imported_first_pytorch_lightning_spawns_what_lightning_forks():
    subprocess.run([sys.executable, either_package.__file__], check=True, env={**os.environ, "PYTHONPATH": str(ROOT)})


def test_its_cli_builds_our_pieces_and_a_mix_of_packages_is_named(tmp_path):
    def job():
        os.chdir(tmp_path)
        import pytorch_lightning as pl
        from pytorch_lightning.cli import LightningCLI

        sys.argv = ["train", "--trainer.strategy={class_path: litflock.strategies.BalancedDDPStrategy}"]
        sys.argv += ["--trainer.callbacks+=litflock.callbacks.EnergyMonitor", "--trainer.accelerator=cpu"]
        cli = LightningCLI(LitLeNet, SyntheticDataModule, run=False)
        assert isinstance(cli.trainer.strategy, BalancedDDPStrategy)
        assert isinstance(cli.trainer.callbacks[0], EnergyMonitor)

        for own, other in [(pl, L), (L, pl)]:
            for module, data, keywords in [
                (users_module(other), users_data(own), {}),
                (users_module(own), users_data(other), {}),
                (users_module(own), None, {"datamodule": users_data(other)}),
            ]:
                trainer = own.Trainer(devices=1, logger=False, num_sanity_val_steps=0, **QUIET)
                with pytest.raises(TypeError, match=f"`{other.__name__}`, but the Trainer comes from `{own.__name__}`"):
                    trainer.fit(module, data, **keywords)

    run_alone(job)


def test_a_program_that_imports_one_name_never_loads_the_other():
    def job():
        L.Trainer(strategy="gossip", devices=1, logger=False, **QUIET)
        assert importlib.util.find_spec("pytorch_lightning") and "pytorch_lightning" not in sys.modules
        assert portable.PortableModule.__bases__ == (L.LightningModule,)
        import pytorch_lightning as pl

        assert issubclass(ImageClassifier, pl.LightningModule) and not issubclass(pl.Callback, L.Callback)

    run_alone(job)


def checks_against_lightnings_classes(path):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    theirs = {a.asname or a.name for node in imports if node.module.startswith("lightning.") for a in node.names}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("isinstance", "issubclass"):
            yield from (f"{path}: {name.id}" for name in ast.walk(node.args[1]) if getattr(name, "id", "") in theirs)
    yield from (f"{path}: {name}" for name in theirs & {"is_overridden"})


def test_no_plug_in_checks_against_the_classes_of_one_package():
    folders = ("callbacks", "common", "datamodules", "lit_models", "strategies")
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert paths and [found for path in paths for found in checks_against_lightnings_classes(path)] == []
