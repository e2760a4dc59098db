import pickle
import time
from pathlib import Path

import lightning.pytorch as L
import torch
from ranks import run_ranks
from torch import nn
from torch.utils.data import DataLoader

from litflock.common.ddp_events import events_of
from litflock.common.events import StrategyEvents, StrategyListener

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Net(L.LightningModule):
    def __init__(self, norm=False, manual=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3) if norm else nn.Identity())
        self.automatic_optimization = not manual

    def training_step(self, batch):
        loss = self.layers(batch).pow(4).mean()
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Diary(L.Callback, StrategyListener):
    def __init__(self):
        self.text = ""

    def on_fit_start(self, trainer, module):
        events_of(trainer).listeners.append(self)

    def on_before_backward(self, *_):
        self.text += "<"

    def on_after_backward(self, *_):
        self.text += ">"

    def on_communication_start(self):
        self.text += "("

    def on_communication_end(self):
        self.text += ")"

    def on_idle_start(self, gap):
        with torch.enable_grad():
            weight = torch.ones(1, requires_grad=True)
            (3 * weight).sum().backward()
        self.text += f"{gap}{weight.grad.item():.0f}"

    def on_idle_end(self, gap):
        self.text += "."


def fit(module, callbacks, strategy="ddp", devices=2, **flags):
    data = DataLoader(torch.randn(16, 3, generator=torch.Generator().manual_seed(0)), batch_size=4)
    trainer = L.Trainer(
        accelerator="cpu", devices=devices, strategy=strategy, max_epochs=1, callbacks=callbacks, **QUIET, **flags
    )
    trainer.fit(module, data)
    return trainer


def diaries():
    texts = {}
    for name, module, flags in [
        ("plain", Net(), {}),
        ("manual", Net(manual=True), {}),
        ("buffers", Net(norm=True), {}),
        ("accumulate", Net(), {"accumulate_grad_batches": 2}),
    ]:
        diary = Diary()
        fit(module, [diary], **flags)
        texts[name] = diary.text
    watched, unwatched = Net(), Net()
    fit(watched, [Diary()])
    fit(unwatched, [])
    return texts, torch.equal(watched.layers[0].weight, unwatched.layers[0].weight)


def test_each_exchange_is_reported_once_and_changes_nothing():
    step = "<(gradients3.)>"
    for texts, same_weights in run_ranks(diaries, 2):
        assert texts == {"plain": step * 2, "manual": step * 2, "buffers": f"{step}(){step}", "accumulate": f"<>{step}"}
        assert same_weights


class Handshake(Diary):
    """Rank 1 starts its backward pass only once rank 0 is idle, so rank 0's wait must lie inside its gap."""

    def __init__(self, folder):
        super().__init__()
        self.idle, self.released = Path(folder, "idle"), Path(folder, "released")

    def on_before_backward(self, trainer, *_):
        if trainer.global_rank == 1:
            while not self.idle.exists():
                time.sleep(0.02)
            time.sleep(0.2)
            self.released.touch()

    def on_idle_start(self, gap):
        self.idle.touch()

    def on_idle_end(self, gap):
        self.waited = self.released.exists()


def handshake(folder):
    callback = Handshake(folder)
    fit(Net(), [callback], max_steps=1)
    return callback.waited


def test_the_gap_holds_the_wait_for_a_late_peer(tmp_path):
    assert run_ranks(handshake, 2, str(tmp_path)) == [True, True]


def test_one_device_has_no_events():
    diary = Diary()
    trainer = fit(Net(), [diary], strategy="auto", devices=1)
    assert diary.text == "<>" * 4
    assert events_of(trainer) is events_of(trainer)


def test_a_watched_strategy_still_pickles():
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn", **QUIET)
    events_of(trainer)
    copy = pickle.loads(pickle.dumps(trainer.strategy))
    assert copy.pre_backward.strategy is copy


def test_a_strategy_with_its_own_events_is_left_alone():
    trainer = L.Trainer(accelerator="cpu", **QUIET)
    trainer.strategy.events = own = StrategyEvents()
    assert events_of(trainer) is own
    assert "pre_backward" not in vars(trainer.strategy)
