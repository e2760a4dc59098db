"""Real pools. Their servers are forked from the tests' warm process, which saves each an import of torch."""

import json
import os
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from pool_jobs import with_callback
from ranks import free_port, start_ranks, stop_ranks
from train_jobs import TINY, fault, refusal, weights

from litflock.pool.queue import Queue
from litflock.scripts.cli import main

BURST = f"{TINY} --strategy burst --widths 2 1 --epochs 2"


def pool(line):
    main(["pool", *shlex.split(line)])


def states():
    return [job.state() for job in Queue("pool").jobs()]


def until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, states()
        time.sleep(0.05)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def server():
    def serve():
        from litflock.pool import runner

        runner.GRACE_SECONDS = 0.2
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]
        main(["pool", "serve", "pool", "--devices", "2"])

    started = start_ranks(serve, 1)
    try:
        until(Queue("pool", create=True).is_served)
        yield started[0][0]
    finally:
        stop_ranks(started)


def test_jobs_run_in_order_past_a_failure_and_share_nothing(capsys):
    pool(f"submit pool {BURST} --out first")
    pool(f"submit pool {TINY} --strategy ddp {fault(2, rank=1)}")
    pool(f"submit pool {TINY} --epochs 1 {with_callback('Litter')}")
    with server() as process:
        pool(f"submit pool {BURST} --wait")
        assert "already serves" in refusal(capsys, "pool serve pool")
        pool("shutdown pool")
        process.join(60)
        assert process.exitcode == 0
    jobs = states()
    assert [job["state"] for job in jobs] == ["done", "failed", "done", "done"]
    times = [job[key] for job in jobs for key in ("started_at", "ended_at")]
    assert times == sorted(times)
    assert (jobs[1]["error"], jobs[1]["failed_rank"]) == ("RuntimeError: the planned fault", 1)
    assert torch.equal(weights("first"), weights("pool/jobs/000004/run"))
    assert jobs[0]["results"]["idle_ms_per_step"] > 0
    assert json.loads(Path("pool/jobs/000003/run/results.json").read_text())["processes"] == 1
    pool("logs pool 2")
    pool("status pool")
    shown = capsys.readouterr().out
    assert "Traceback" in shown
    assert "Job 2 failed: RuntimeError: the planned fault" in shown


@pytest.mark.slow
@pytest.mark.parametrize("how", ["kill", "shutdown --now"])
def test_a_stopped_pool_loses_no_job(how):
    pool(f"submit pool {BURST} --checkpoint_every 2 {with_callback('Stall', step=9)} --out stopped")
    pool(f"submit pool {BURST} --out whole")
    with server() as process:
        until(Path("stalled").exists)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill() if how == "kill" else pool("shutdown pool --now")
        until(lambda: all(map(has_ended, family)))
    assert len(family) == 3
    with server():
        until(lambda: states()[1]["state"] not in ("queued", "running"))
        pool("shutdown pool")
    assert [(job["state"], job["attempts"]) for job in states()] == [("done", 2), ("done", 1)]
    assert states()[0]["results"]["resumed_at_step"] == 8
    assert torch.equal(weights("stopped"), weights("whole"))


def test_a_job_that_hangs_is_cancelled_and_one_that_is_killed_goes_on():
    pool(f"submit pool {BURST} {with_callback('Stall', step=1)}")
    pool(f"submit pool {BURST} {fault(8, 'rank SIGKILL', rank=1)}")
    with server():
        until(Path("stalled").exists)
        hanging = psutil.Process(int(Path("stalled").read_text()))
        pool("cancel pool 1")
        assert has_ended(hanging)
        until(lambda: states()[1]["state"] not in ("queued", "running"))
        pool("shutdown pool")
    assert [job["state"] for job in states()] == ["cancelled", "done"]
    assert states()[1]["results"]["resumed_at_step"] == 6


@pytest.mark.slow
def test_under_torchrun():
    pool(f"submit pool {BURST}")
    pool(f"submit pool {TINY} --strategy ddp --devices 1 --epochs 1")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={free_port()}", "-m", "litflock", "pool", "serve", "pool", "--drain"]
    support = str(Path(sys.modules["train_jobs"].__file__).parent)
    subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": support, "GLOO_SOCKET_IFNAME": "lo"})
    assert [job["state"] for job in states()] == ["done", "done"]
    assert [job["results"]["steps"] for job in states()] == [12, 12]
