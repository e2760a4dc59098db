"""What the callbacks send to other processes."""

import os
from pathlib import Path

import torch.distributed as dist
from burst_fixtures import Learner, batches, trainer
from lightning.pytorch.loggers import CSVLogger
from ranks import run_ranks

from litflock.callbacks import IdleHarvester, LatencyProfiler, ProfilerWindow
from litflock.strategies import GossipStrategy


def test_under_gossip_nothing_is_unpickled_and_folders_and_losses_stay_at_home(tmp_path):
    def job():
        dist.all_gather_object = dist.broadcast_object_list = None
        rank = int(os.environ["RANK"])
        harvester = IdleHarvester(Learner().double(), batches([(4,)]), warmup_steps=0, measure_steps=1)
        profiler, window = LatencyProfiler(1, verbose=False), ProfilerWindow(start=1, steps=1)
        settings = {"precision": "64-true", "logger": CSVLogger(tmp_path / f"site{rank}")}
        fitter = trainer(strategy=GossipStrategy(2), devices=2, callbacks=[harvester, profiler, window], **settings)
        fitter.fit(Learner(), batches([(4,)] * 8))
        return harvester.report["ranks"], profiler.reports["train"]

    for rank, (ranks, latency) in enumerate(run_ranks(job, 2)):
        assert ["background_last_loss" in figures for figures in ranks] == [rank == 0, rank == 1]
        assert latency["steps"] > 0
        folder = Path(tmp_path, f"site{rank}/lightning_logs/version_0")
        assert [path.name for path in folder.glob("background/*")] == [f"background-rank{rank}.ckpt"]
        assert [path.name for path in folder.glob("trace*.json")] == [f"trace-train-rank{rank}.json"]
