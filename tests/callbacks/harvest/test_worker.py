import copy
import itertools
from types import SimpleNamespace

import pytest
import torch
from burst_fixtures import SmallNet, batches, distance
from torch.nn import functional as F

from litflock.callbacks.harvest import worker
from litflock.callbacks.harvest.ambient import AmbientState
from litflock.callbacks.harvest.job import BackgroundJob

CPU = torch.device("cpu")


@pytest.fixture
def sliced(monkeypatch):
    """A worker on a clock that advances by one at every look, so that each slice takes one second."""
    ticks = itertools.count(1)
    monkeypatch.setattr(worker, "time", SimpleNamespace(perf_counter=lambda: float(next(ticks))))
    job = BackgroundJob(SmallNet(), list(batches([(4,)] * 3, dtype=torch.float32)), None, CPU)
    made = worker.SlicedWorker(job, AmbientState(0, CPU))
    yield made
    made.close()


def work(sliced, seconds):
    before = sliced.busy_seconds
    sliced.start(seconds)
    sliced._await_parking()
    return sliced.busy_seconds - before


def test_a_sliced_job_trains_as_an_uninterrupted_one(sliced):
    plain = copy.deepcopy(sliced.job.model)
    sliced.run_steps(1)
    gaps = 0
    while sliced.job.steps < 3:
        assert 0 < work(sliced, 5) <= 5
        gaps += 1
    work(sliced, 5)
    sliced.run_steps(0)
    assert gaps > 20
    assert (sliced.job.steps, sliced.job.images) == (4, 16)

    optimizer = torch.optim.SGD(plain.parameters(), lr=0.01, momentum=0.9)
    for inputs, targets in itertools.islice(itertools.cycle(batches([(4,)] * 3, dtype=torch.float32)), 4):
        optimizer.zero_grad()
        F.cross_entropy(plain(inputs), targets).backward()
        optimizer.step()
    assert distance(plain.state_dict(), sliced.job.model.state_dict()) == 0


def test_no_slice_starts_in_a_gap_too_short_for_it(sliced):
    sliced.run_steps(1)
    assert work(sliced, 0.9) == 0


def test_it_closes_wherever_it_has_paused(sliced):
    sliced.run_steps(1)
    for seconds in range(4, 80, 9):
        other = worker.SlicedWorker(BackgroundJob(SmallNet(), batches([(4,)]), None, CPU), AmbientState(0, CPU))
        work(other, seconds)
        other.close()
        assert not other._thread.is_alive()
