import csv
import json
import pickle
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from ranks import run_ranks
from virtual_time import DELAYS, Clock, SlowModule, quiet_trainer, slow_loader

from litflock.callbacks import LatencyProfiler
from litflock.callbacks.latency.records import PHASES
from litflock.callbacks.latency.report import describe
from litflock.common.ddp_events import events_of
from litflock.common.errors import UsageError
from litflock.common.events import StrategyListener

INFERENCE = {phase: DELAYS[phase] for phase in ("data", "copy", "forward")}


def assert_phases(report, seconds):
    for figure in ("p50_ms", "p99_ms", "mean_ms", "max_ms"):
        found = {phase: figures[figure] for phase, figures in report["phases"].items()}
        assert found == pytest.approx({phase: 1e3 * seconds.get(phase, 0) for phase in PHASES}, rel=0.002, abs=1e-9)
    assert report["step"]["mean_ms"] == pytest.approx(1e3 * sum(seconds.values()))


@pytest.mark.parametrize("manual", [False, True])
def test_each_delay_lands_in_its_own_phase_and_validation_in_none_of_them(manual):
    clock = Clock()
    profiler = LatencyProfiler(2, clock=clock)
    trainer = quiet_trainer(profiler, max_epochs=2, val_check_interval=4)
    trainer.fit(SlowModule(clock, manual), slow_loader(clock, 10), slow_loader(clock, 3))
    assert_phases(profiler.reports["train"], DELAYS)
    assert_phases(profiler.reports["val"], INFERENCE)
    assert (profiler.reports["train"]["steps"], profiler.reports["val"]["steps"]) == (18, 10)
    assert profiler.reports["train"]["batches_per_second"] == pytest.approx(1 / 0.048)
    assert profiler.reports["train"]["samples_per_second"] == pytest.approx(4 / 0.048)
    assert profiler.reports["train"]["bottleneck"].startswith("71% of each step computes")


def test_validate_test_and_predict_are_measured_and_logged():
    clock = Clock()
    profiler = LatencyProfiler(1, clock=clock, dirpath="out")
    for call, stage in [("validate", "val"), ("test", "test"), ("predict", "predict")]:
        logger = CSVLogger("logs", version=stage)
        profiler.dirpath = "out" if stage == "predict" else None
        getattr(quiet_trainer(profiler, logger=logger), call)(SlowModule(clock), slow_loader(clock, 5))
        assert_phases(profiler.reports[stage], INFERENCE)
        (row,) = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
        assert float(row["latency/p99_ms"]) == pytest.approx(20)
    assert json.loads(Path("out/latency.json").read_text()) == {"format_version": 1, **profiler.reports}
    assert {path.name for path in Path("out").glob("*.png")} == {"latency.png", "phases.png"}


def test_slow_callbacks_are_other_and_a_users_own_profiler_still_works():
    clock = Clock()

    class Slow(L.Callback):
        def on_train_batch_start(self, *_):
            clock.sleep(0.001)

        def on_train_batch_end(self, *_):
            clock.sleep(0.002)

    profiler = LatencyProfiler(1, clock=clock)
    trainer = quiet_trainer(profiler, Slow(), profiler="simple")
    trainer.fit(SlowModule(clock), slow_loader(clock, 5))
    assert_phases(profiler.reports["train"], {**DELAYS, "other": 0.003})
    assert len(trainer.profiler.recorded_durations["run_training_batch"]) == 5
    assert "start" not in vars(trainer.profiler)
    assert trainer.callback_metrics["latency/other_ms"] == pytest.approx(3)


def test_a_slow_loader_is_named_and_few_samples_are_noted(capsys):
    clock = Clock()
    profiler = LatencyProfiler(0, warmup_epochs=1, clock=clock)
    quiet_trainer(profiler, max_epochs=2).fit(SlowModule(clock), slow_loader(clock, 4, delay=0.067))
    printed = capsys.readouterr().out
    assert "62% of each step waits for data: raise num_workers." in printed
    assert "few samples (4): MLPerf asks for 130 for p95 and 662 for p99" in printed


def test_a_loaders_slow_start_is_a_wait_for_data():
    clock = Clock()

    class SlowStart:
        def __iter__(self):
            clock.sleep(0.5)
            return iter([torch.ones(4, 2)] * 3)

    profiler = LatencyProfiler(0, warmup_epochs=1, clock=clock)
    quiet_trainer(profiler, max_epochs=2).fit(SlowModule(clock), SlowStart())
    assert profiler.reports["train"]["phases"]["data"]["max_ms"] == pytest.approx(500)


def test_a_run_that_is_all_warmup_says_so():
    clock, profiler = Clock(), LatencyProfiler()
    with pytest.warns(UserWarning, match="all 3 steps were warm-up"):
        quiet_trainer(profiler).fit(SlowModule(clock), slow_loader(clock, 3))
    assert profiler.reports == {}
    with pytest.raises(UsageError, match="0 or more"):
        LatencyProfiler(-1)


def test_any_batch_will_do_and_a_used_profiler_pickles():
    class Echo(L.LightningModule):
        def predict_step(self, batch):
            return batch

    profiler = LatencyProfiler(0)
    quiet_trainer(profiler).predict(Echo(), iter([object(), 3, "text"]))
    assert profiler.reports["predict"]["steps"] == 3
    quiet_trainer(profiler).test(SlowModule(Clock()), slow_loader(Clock(), 2))
    assert pickle.loads(pickle.dumps(profiler)).reports == profiler.reports


def test_a_resumed_run_is_measured_from_where_it_resumes():
    clock = Clock()
    first = quiet_trainer(max_steps=3)
    first.fit(SlowModule(clock), slow_loader(clock, 8))
    first.save_checkpoint("middle.ckpt")
    profiler = LatencyProfiler(1, clock=clock)
    quiet_trainer(profiler, max_epochs=2).fit(SlowModule(clock), slow_loader(clock, 8), ckpt_path="middle.ckpt")
    assert_phases(profiler.reports["train"], DELAYS)


def test_a_crash_leaves_the_trainer_as_it_was():
    clock = Clock()
    trainer = quiet_trainer(LatencyProfiler())
    with pytest.raises(TypeError):
        trainer.fit(SlowModule(clock, forward_delays=["crash"]), slow_loader(clock, 3))
    assert "start" not in vars(trainer.profiler)
    assert not events_of(trainer).listeners


class SlowLink(StrategyListener):
    def __init__(self, clock, seconds):
        self.clock, self.seconds = clock, seconds

    def on_idle_start(self, gap):
        self.clock.sleep(self.seconds)


def forward_delays(rank):
    return np.random.default_rng(rank).lognormal(-5 + rank, 0.7, 150)


def profile_ddp():
    clock = Clock()
    profiler = LatencyProfiler(0, clock=clock)
    trainer = quiet_trainer(profiler, strategy="ddp", devices=2)
    # Rank 0 has the longer steps, but only because it waits.
    events_of(trainer).listeners.append(SlowLink(clock, [0.05, 0.001][trainer.global_rank]))
    trainer.fit(SlowModule(clock, forward_delays=forward_delays(trainer.global_rank)), slow_loader(clock, 300))
    trainer.predict(SlowModule(clock), slow_loader(clock, 6))
    return profiler.reports


def test_ranks_are_merged_from_their_distributions():
    reports, other = run_ranks(profile_ddp, 2)
    assert reports == other
    report = reports["train"]
    fixed = sum(DELAYS.values()) - DELAYS["forward"]
    steps = np.concatenate([forward_delays(0) + fixed + 0.05, forward_delays(1) + fixed + 0.001])
    forward = np.concatenate([forward_delays(0), forward_delays(1)])
    for figures, values in [(report["step"], steps), (report["phases"]["forward"], forward)]:
        expected = 1e3 * np.percentile(values, [50, 95, 99], method="inverted_cdf")
        assert [figures["p50_ms"], figures["p95_ms"], figures["p99_ms"]] == pytest.approx(expected, rel=0.002)
    assert [rank["phases"]["communication"]["mean_ms"] for rank in report["ranks"]] == pytest.approx([50, 1])
    assert report["phases"]["backward"]["max_ms"] == pytest.approx(23)
    assert report["slowest_rank"] == 1
    assert reports["predict"]["steps"] == 6


def profile_hidden_waits():
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    class Sharded(SlowModule):
        def configure_model(self):
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    found = []
    for kind, strategy in [(SlowModule, "ddp"), (Sharded, ModelParallelStrategy(2, 1))]:
        # A wait inside the forward pass makes both ranks' passes about as long as the slower one's.
        clock = Clock()
        profiler = LatencyProfiler(0, clock=clock)
        trainer = quiet_trainer(profiler, strategy=strategy, devices=2)
        trainer.fit(kind(clock, forward_delays=[0.031 - 0.001 * trainer.global_rank] * 2), slow_loader(clock, 4))
        found.append((profiler.reports["train"], set(trainer.callback_metrics)))
    return found


def test_no_rank_is_blamed_where_waits_cannot_be_seen():
    (ddp, ddp_keys), (fsdp, fsdp_keys) = run_ranks(profile_hidden_waits, 2)[0]
    assert ddp["slowest_rank"] is fsdp["slowest_rank"] is None
    assert "No rank is clearly slower" in describe(ddp, "") and "slowest rank are unknown" in describe(fsdp, "")
    assert "computes the model or waits" in fsdp["bottleneck"]
    assert "latency/slowest_rank" not in ddp_keys and ddp_keys - fsdp_keys == {"latency/communication_ms"}


def test_samples_are_counted_by_the_loaders_batch_size_or_said_to_be_unknown(capsys):
    class AnyBatch(SlowModule):
        def forward(self, batch):
            return super().forward(torch.ones(1, 2))

    clock, images = Clock(), [torch.ones(3, 8, 8)] * 16
    profiler = LatencyProfiler(0, clock=clock)
    quiet_trainer(profiler).fit(AnyBatch(clock), torch.utils.data.DataLoader(images * 2, 16, collate_fn=tuple))
    report = profiler.reports["train"]
    assert report["samples_per_second"] == pytest.approx(16 * report["batches_per_second"])
    trainer = quiet_trainer(profiler)
    trainer.fit(AnyBatch(clock), torch.utils.data.DataLoader([images] * 2, None))
    assert profiler.reports["train"]["samples_per_second"] is None
    assert "latency/samples_per_second" not in trainer.callback_metrics
    assert "samples per second are unknown" in capsys.readouterr().out


def profile_slow_broadcasts():
    clock, broadcast = Clock(), torch.distributed.broadcast
    torch.distributed.broadcast = lambda *args, **kwargs: (clock.sleep(0.004), broadcast(*args, **kwargs))[1]
    profiler = LatencyProfiler(1, clock=clock)
    quiet_trainer(profiler, strategy="ddp", devices=2).fit(SlowModule(clock), slow_loader(clock, 8))
    return profiler.reports["train"]


def test_lightnings_own_broadcast_before_each_step_is_communication():
    assert_phases(run_ranks(profile_slow_broadcasts, 2)[0], {**DELAYS, "communication": 0.004})


def profile_gossip():
    from litflock.strategies import GossipStrategy, shared

    clock = shared(Clock())
    profiler = LatencyProfiler(1, clock=clock)
    trainer = quiet_trainer(profiler, strategy=GossipStrategy(nodes=6, algorithm="dsgd", fuse=False), devices=2)
    events_of(trainer).listeners.append(SlowLink(clock, 0.004))
    trainer.fit(SlowModule(clock), slow_loader(clock, 24))
    return profiler.reports["train"]


def test_under_gossip_a_step_adds_up_its_nodes():
    report = run_ranks(profile_gossip, 2)[0]
    means = {phase: figures["p50_ms"] / 1e3 for phase, figures in report["phases"].items()}
    for phase in ("data", "copy", "forward", "backward"):
        assert means[phase] == pytest.approx(3 * DELAYS[phase], rel=0.002)
    assert means["optimizer"] >= DELAYS["optimizer"] * 0.998
    assert means["communication"] == pytest.approx(0.004, rel=0.002)
    assert means["other"] == 0
    assert report["samples_per_second"] == pytest.approx(12 * report["batches_per_second"])


@pytest.mark.gpu
def test_on_cuda_a_slow_kernel_counts_where_it_was_launched():
    class Spinning(SlowModule):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch.to(device)

        def forward(self, batch):
            torch.cuda._sleep(100_000_000)
            return super().forward(batch)

    clock, profiler = Clock(), LatencyProfiler(2)
    quiet_trainer(profiler, accelerator="cuda").fit(Spinning(clock), slow_loader(clock, 12))
    assert profiler.reports["train"]["steps"] == 10
    assert profiler.reports["train"]["phases"]["forward"]["share"] > 0.5
