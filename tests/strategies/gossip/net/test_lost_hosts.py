"""Real processes that die, return and lag, while the others train on."""

import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
from plain_gossip import Classifier, assert_close, gossip, images, node_states, val_loader
from ranks import run_alone, run_ranks
from torch.utils.data import DataLoader

from litflock.callbacks import EnergyMonitor, LatencyProfiler
from litflock.common.errors import UsageError
from litflock.scripts.benchmarks.chaos import chaos_round
from litflock.scripts.benchmarks.failing_hosts import HOSTS, Blobs, Job, Mishap, blobs
from litflock.scripts.benchmarks.hosts import can_make_hosts, hosts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks its hosts")


def until(condition, job, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "\n".join(map(job.log_of, range(HOSTS)))
        time.sleep(0.02)


def finish(job):
    until(lambda: all(job.processes[rank].exitcode is not None for rank in range(HOSTS)), job)
    return [job.processes[rank].exitcode for rank in range(HOSTS)], [job.log_of(rank) for rank in range(HOSTS)]


def start_all(job, victim, step=30):
    for rank in range(HOSTS):
        job.start(rank, Mishap("kill", step=step) if rank == victim else None)
    until(lambda: job.processes[victim].exitcode, job)


def unbroken(devices, **strategy):
    trainer = gossip(Classifier(), val=val_loader(), devices=devices, strategy={"final_rounds": 1, **strategy})
    return node_states(trainer), trainer.strategy.bytes_sent, trainer.strategy.node_metrics["val_loss"]


def with_each_rule(devices):
    rules = [{}, {"algorithm": "relay"}, {"algorithm": "auto"}, {"algorithm": "diloco", "local_steps": 2}]
    rules.append({"algorithm": None, "graph": None})
    return [unbroken(devices, on_failure="continue", **rule) for rule in rules]


@pytest.mark.slow
def test_with_no_fault_the_processes_change_nothing():
    several = run_ranks(with_each_rule, 3, 3)[2]
    assert_close(several, with_each_rule(1))
    assert_close(several[0], unbroken(1))


def killed_and_back(folder, rule, victim):
    strategy = {"algorithm": rule, "final_rounds": 4, "local_steps": 5 if rule == "diloco" else 1}
    strategy["graph"] = rule and "ring"
    with closing(Job(folder, strategy, epochs=15, has_own_store=victim == 0)) as job:
        start_all(job, victim)
        job.start(victim, hidden=33)
        until(lambda: job.processes[victim].exitcode, job)
        job.start(victim)
        return *finish(job), [job.result_of(rank) for rank in range(HOSTS)], [s for s, _ in job.steps_of(victim)]


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "victim"), [("auto", 2), (None, 1), ("diloco", 0)])
def test_a_killed_host_comes_back_and_one_with_another_model_is_refused(rule, victim, tmp_path):
    codes, logs, results, steps = run_alone(killed_and_back, tmp_path, rule, victim)
    assert codes == [0] * HOSTS, "\n".join(logs)
    assert all(f"Rank {victim} differs in the model's" in logs[rank] for rank in (victim, 3))
    assert logs[3].count(f"because rank {victim} (node {victim}) died") == 1
    assert all(result == results[0] for result in results) and results[0]["accuracy"] > 0.9
    (absence,) = results[0]["absences"]
    assert absence["nodes"] == [victim] and 30 <= absence["from_step"] < 45
    assert steps[steps.index(absence["to_step"] + 1) :] == list(range(absence["to_step"] + 1, 301))
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["global_step"] == 300


def left_alone(folder, victim, **strategy):
    with closing(Job(folder, strategy, epochs=3, pace=0)) as job:
        start_all(job, victim)
        return *finish(job), job.result_of(2)


@pytest.mark.slow
@pytest.mark.parametrize(("graph", "victim"), [("ring", 3), (None, 0)])
def test_a_checkpoint_written_while_a_host_was_away_resumes_with_all(graph, victim, tmp_path):
    codes, logs, result = run_alone(lambda: left_alone(tmp_path, victim, algorithm="auto", graph=graph))
    assert codes == [-9 * (rank == victim) for rank in range(HOSTS)], "\n".join(logs)
    assert result["absences"][0]["to_step"] is None
    strategy = {"nodes": HOSTS, "algorithm": "auto", "graph": graph, "on_failure": "continue"}
    trainer = gossip(Blobs(), blobs(), ckpt_path=tmp_path / "last.ckpt", strategy=strategy, max_epochs=8)
    assert min(trainer.strategy.node_metrics["acc"]) > 0.9 and trainer.strategy.absences[0]["to_step"] == 60


@pytest.mark.parametrize(
    ("victim", "strategy", "message"),
    [
        (1, {"min_nodes": 4}, "That leaves 3 of 4 nodes"),
        (0, {"min_nodes": 4}, "rank 0 (node 0) died"),
        (1, {"on_failure": "stop", "max_staleness": 3}, "rank 1 (node 1) died"),
    ],
)
def test_a_job_that_may_not_go_on_ends_with_the_reason(victim, strategy, message, tmp_path):
    codes, logs, _ = run_alone(lambda: left_alone(tmp_path, victim, **strategy))
    assert all(codes) and "PeerError" in logs[2] and message in logs[2], "\n".join(logs)


@pytest.mark.parametrize(
    ("callback", "strategy"), [(EnergyMonitor, {"on_failure": "continue"}), (LatencyProfiler, {"max_staleness": 1})]
)
def test_a_callback_whose_figures_cover_all_ranks_is_refused(callback, strategy):
    with pytest.raises(UsageError, match=f"{callback.__name__} needs all processes"):
        gossip(Classifier(), num_nodes=2, strategy=strategy, callbacks=[callback()])


class Stalling(Classifier):
    """Rank 1 stands still after its second step, until rank 0 has run as far ahead as it can."""

    def on_train_batch_end(self, *_):
        Path(f"rank{self.global_rank}").write_text(str(self.global_step))
        if self.global_rank == 1 and self.global_step == 2:
            while not (Path("rank0").exists() and Path("rank0").read_text() == "5"):
                time.sleep(0.01)
            time.sleep(0.5)
            Path("seen").write_text(Path("rank0").read_text())


def test_a_process_runs_as_far_ahead_as_the_staleness_allows():
    def job():
        gossip(Stalling(), DataLoader(images(40, 0), 2), devices=2, strategy={"nodes": 2, "max_staleness": 3})

    run_ranks(job, 2)
    assert Path("seen").read_text() == "5"


@pytest.mark.slow
@pytest.mark.skipif(not can_make_hosts(), reason="needs root and iproute2")
def test_chaos(tmp_path):
    def rounds():
        with hosts(HOSTS + 1) as network:
            for seed in range(5):
                (folder := tmp_path / str(seed)).mkdir()
                yield chaos_round(seed, network, folder, timeout=4)[1]

    assert run_alone(lambda: list(rounds())) == [[]] * 5
