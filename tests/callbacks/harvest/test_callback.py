import pickle
import random
import threading
import time

import lightning as L
import numpy as np
import pytest
import torch
from burst_fixtures import Learner, distance, trainer
from ranks import run_ranks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from litflock.callbacks import IdleHarvester
from litflock.common.ddp_events import events_of
from litflock.common.errors import UsageError
from litflock.lit_models import ImageClassifier, LitLeNet


class Noisy(TensorDataset):
    """Draws from all three global generators, as augmentation does."""

    def __init__(self, samples=96):
        inputs = torch.randn(samples, 6, generator=torch.Generator().manual_seed(0))
        super().__init__(inputs, inputs[:, :3].argmax(1))

    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + 0.01 * (random.random() + np.random.rand() + torch.rand(6)), target


def network():
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))


class SlowFirstRank(L.Callback):
    def on_before_backward(self, trainer, *_):
        time.sleep(0.03 * trainer.is_global_zero)


class Gap(L.Callback):
    """An idle gap in each step of a single process."""

    def on_before_backward(self, trainer, *_):
        with events_of(trainer).idle("test"):
            time.sleep(0.02)


def harvester(background=None, **settings):
    settings = {"warmup_steps": 1, "measure_steps": 3, "max_slowdown": 100, **settings}
    return IdleHarvester(network() if background is None else background, **settings)


def fit(callbacks, ckpt_path=None, **settings):
    L.seed_everything(0, verbose=False)
    module = Learner(network())
    fitter = trainer(callbacks=callbacks, use_distributed_sampler=True, **settings)
    fitter.fit(module, DataLoader(Noisy(), 4, shuffle=True), DataLoader(Noisy(8), 4), ckpt_path=ckpt_path)
    return fitter


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["burst", "ddp", "gossip"])
def test_the_foreground_is_bit_identical_and_the_background_learns(kind, tmp_path):
    def job():
        from litflock import strategies

        build = {
            "burst": lambda: strategies.BurstParallelStrategy(widths=[2, 1]),
            "ddp": lambda: "ddp",
            "gossip": lambda: strategies.GossipStrategy(nodes=2, graph="full", fuse=False),
        }[kind]
        harvesting, outcomes = harvester(dirpath=tmp_path), []
        for extra in ([], [harvesting]):
            fitter = fit([SlowFirstRank(), *extra], strategy=build(), devices=2, max_epochs=2)
            draws = torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])
            outcomes.append({**fitter.lightning_module.state_dict(), "draws": draws})
        return distance(*outcomes), harvesting.report, harvesting.background.state_dict()

    (first_distance, report, _), (second_distance, same_report, background) = run_ranks(job, 2)
    assert first_distance == second_distance == 0
    assert {**report, "ranks": None} == {**same_report, "ranks": None}
    assert (report == same_report) == (kind != "gossip")  # where each rank keeps its losses to itself
    report = same_report
    waiting = report["ranks"][1]
    assert waiting["background_images_per_step"] > 0
    assert waiting["background_last_loss"] < waiting["background_first_loss"]
    assert distance(torch.load(tmp_path / "background-rank1.ckpt", weights_only=True)["state_dict"], background) == 0


def test_the_background_resumes_with_the_run_and_a_new_run_keeps_the_old_file(tmp_path):
    def saved_steps(folder):
        return torch.load(tmp_path / folder / "background-rank0.ckpt", weights_only=True)["global_step"]

    fit([Gap(), harvester()], max_steps=8).save_checkpoint("first.ckpt")
    steps = saved_steps("background")
    with pytest.warns(UserWarning, match="ended within the 4 steps"):
        fit([Gap(), harvester()], max_steps=1)
    assert (saved_steps("background"), saved_steps("background-v1")) == (steps, 3)
    fit([Gap(), harvester()], ckpt_path="first.ckpt", max_steps=9, max_epochs=2)
    assert saved_steps("background") == steps + 3
    with pytest.raises(UsageError, match="another background model"):
        fit([harvester(nn.Linear(6, 3))], ckpt_path="first.ckpt", max_steps=9, max_epochs=2)


def test_a_saved_lightning_module_loads_from_its_checkpoint(tmp_path):
    from litflock.datamodules import SyntheticDataModule

    background = LitLeNet(lr=0.01)
    fit([harvester(background, data=SyntheticDataModule(train_size=32), dirpath=tmp_path)], max_steps=1)
    loaded = LitLeNet.load_from_checkpoint(tmp_path / "background-rank0.ckpt", weights_only=True)
    assert distance(loaded.state_dict(), background.state_dict()) == 0


def test_a_module_with_its_own_step_data_and_optimizer():
    class Regression(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.level, self.sizes = nn.Parameter(torch.zeros(())), set()

        def training_step(self, batch, batch_idx):
            self.sizes.add(len(batch["y"]))
            self.log("loss", 0.0)
            return {"loss": (batch["y"] - self.level).square().mean()}

        def train_dataloader(self):
            return DataLoader([{"y": torch.tensor(2.0)}] * 40, 5)

        def configure_optimizers(self):
            return [torch.optim.SGD(self.parameters(), lr=0.25)], []

    background = Regression()
    fit([harvester(background)], max_steps=1)
    assert (background.level.item(), background.sizes) == (1.75, {16})


def test_a_paused_harvester_trains_nothing():
    class Pause(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            resting.paused = trainer.global_step >= 4

    resting = harvester()
    fit([Gap(), resting, Pause()], max_steps=8)
    assert resting.report["ranks"][0]["background_steps"] == 3


def test_without_a_background_it_measures_and_logs(tmp_path):
    measuring = IdleHarvester()
    fit([Gap(), measuring], max_steps=3, logger=L.pytorch.loggers.CSVLogger(tmp_path, name="", version=""))
    report = measuring.report
    assert report["idle_ms_per_step"] >= 20
    assert report["device_ms_per_step"] + report["idle_ms_per_step"] == pytest.approx(report["foreground_ms_per_step"])
    assert report["background_images_per_step"] == 0
    assert "harvest/idle_ms_per_step" in (tmp_path / "metrics.csv").read_text()
    assert not (tmp_path / "background").exists()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: harvester(nn.Linear(7, 3)), "background job failed"),
        (lambda: harvester(data=[]), "no batches"),
        (lambda: harvester(ImageClassifier(network(), schedule="cosine")), "constant learning rate"),
        (lambda: harvester("lenet5"), "must be a LightningModule"),
        (lambda: harvester(batch_size=0), "batch_size"),
        (lambda: harvester(max_slowdown=0.1), "ratio of at least 1"),
    ],
)
def test_mistakes(build, message):
    with pytest.raises(UsageError, match=message):
        fit([build()], max_steps=1)
    assert "litflock-harvest" not in [thread.name for thread in threading.enumerate()]


def test_yaml_and_pickling():
    from jsonargparse import ArgumentParser

    parser = ArgumentParser()
    parser.add_argument("callback", type=L.Callback)
    text = """callback:
      class_path: litflock.callbacks.IdleHarvester
      init_args:
        background: {class_path: litflock.lit_models.LitLeNet}
        data: {class_path: litflock.datamodules.SyntheticDataModule}
        optimizer: {class_path: torch.optim.Adam}
    """
    built = parser.instantiate(parser.parse_string(text)).callback
    assert isinstance(built.optimizer(built.background.parameters()), torch.optim.Adam)
    assert isinstance(built.data, L.LightningDataModule)
    assert pickle.loads(pickle.dumps(harvester(LitLeNet()))).batch_size == 16


@pytest.mark.gpu
def test_on_a_gpu():
    harvesting = harvester()
    fitters = [fit([Gap(), *extra], accelerator="cuda", devices=1) for extra in ([], [harvesting])]
    assert distance(*(fitter.lightning_module.state_dict() for fitter in fitters)) == 0
    assert harvesting.report["background_images_per_step"] > 0
