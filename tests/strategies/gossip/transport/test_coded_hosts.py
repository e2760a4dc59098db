"""Compressed relaying between real processes, one of which dies and returns."""

import sys
import time
from contextlib import closing

import pytest
from ranks import run_alone

from litflock.scripts.benchmarks.failing_hosts import HOSTS, Job, Mishap

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks its hosts")


def killed_and_back(folder):
    def wait_for(ranks):
        deadline = time.monotonic() + 240
        while any(job.processes[rank].exitcode is None for rank in ranks):
            assert time.monotonic() < deadline, "\n".join(map(job.log_of, range(HOSTS)))
            time.sleep(0.02)

    with closing(Job(folder, {"algorithm": "auto:bits=4", "max_staleness": 2, "final_rounds": 4}, epochs=15)) as job:
        for rank in range(HOSTS):
            job.start(rank, Mishap("kill", step=30) if rank == 2 else None)
        wait_for([2])
        job.start(2)
        wait_for(range(HOSTS))
        assert not any(job.processes[rank].exitcode for rank in range(HOSTS)), "\n".join(map(job.log_of, range(HOSTS)))
        return [job.result_of(rank) for rank in range(HOSTS)]


@pytest.mark.slow
def test_compressed_messages_train_through_lag_and_the_loss_and_return_of_a_host(tmp_path):
    results = run_alone(killed_and_back, tmp_path)
    assert all(result == results[0] for result in results) and results[0]["accuracy"] > 0.9
    (absence,) = results[0]["absences"]
    assert absence["nodes"] == [2] and absence["to_step"] is not None
