"""The plug-ins do not disturb each other."""

import pytest
import torch
from energy_jobs import STEP_SECONDS, make_trainer, on_stand_in, slowdown, spend
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.loggers import WandbLogger
from nvml_stand_in import gpus
from offline_wandb import offline_runs

from litflock.callbacks import EnergyMonitor, LatencyProfiler, PowerLimitOptimizer
from litflock.datamodules import DirichletDataModule, SyntheticDataModule
from litflock.lit_models import LitLeNet
from litflock.strategies import GUT, GossipStrategy

NODES, STEPS_PER_EPOCH = 4, 60


class DrawPower(Callback):
    def on_train_batch_start(self, trainer, *args):
        spend([trainer.global_rank], STEP_SECONDS * max(slowdown(gpu.limit) for gpu in gpus()), 280)


def train(devices, epochs, callbacks=(), ckpt_path=None, **options):
    seed_everything(0)
    pooled = SyntheticDataModule(batch_size=2, image_size=12, train_size=2 * NODES * STEPS_PER_EPOCH, val_size=8)
    strategy = GossipStrategy(NODES, algorithm=GUT(scaling=0.01))
    trainer = make_trainer(list(callbacks), strategy=strategy, devices=devices, max_epochs=epochs, **options)
    trainer.fit(LitLeNet(image_size=12, lr=0.01), DirichletDataModule(pooled, NODES, alpha=0.1), ckpt_path=ckpt_path)
    assert strategy.fused
    return trainer, [strategy.node_state_dict(node) for node in range(NODES)]


def train_with_everything(devices, epochs, ckpt_path=None):
    monitor, search = EnergyMonitor(), PowerLimitOptimizer(warmup_steps=2, profile_steps=10)
    logger = WandbLogger(offline=True, id="together")
    callbacks = DrawPower(), monitor, search, LatencyProfiler(verbose=False)
    trainer, weights = train(devices, epochs, callbacks, ckpt_path, logger=logger)
    trainer.save_checkpoint("last.ckpt")
    logger.experiment.finish()
    return weights, monitor.joules, search.chosen


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_gossip_with_every_callback_and_wandb_equals_gossip_alone_through_a_resume(tmp_path, devices):
    def job():
        _, first_joules, _ = train_with_everything(devices, 1)
        weights, joules, chosen = train_with_everything(devices, 3, "last.ckpt")
        torch.testing.assert_close(weights, train(devices, 3)[1], rtol=0, atol=0)
        assert chosen == {"Stand-in": 200} and joules > 2 * first_joules > 0
        return joules

    (joules, *_), machine = on_stand_in(tmp_path, job, *[{}] * devices, ranks=devices)
    assert [gpu.limit for gpu in machine] == [260] * devices
    assert joules == pytest.approx(sum(gpu.joules for gpu in machine), rel=0.05)
    _, resumed = offline_runs(tmp_path)
    for key in ("val/acc_consensus", "gossip/bytes_sent", "energy/joules", "power/limit_watts", "latency/p99_ms"):
        assert resumed.values(key), key
