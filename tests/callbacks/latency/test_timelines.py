"""The CUDA timeline against a pretend GPU that runs behind the host."""

import pytest
import torch

from litflock.callbacks.latency.timelines import CudaTimeline


class Gpu:
    queued_ms = reached_ms = waits = 0


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.ms = gpu.queued_ms

        def query(self):
            return self.ms <= gpu.reached_ms

        def synchronize(self):
            gpu.waits += not self.query()
            gpu.reached_ms = max(gpu.reached_ms, self.ms)

        def elapsed_time(self, end):
            assert self.query() and end.query()
            return end.ms - self.ms

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    return gpu


def run_steps(timeline, gpu, count, steps):
    for _ in range(count):
        for phase, ms in [("forward", 2), ("backward", 5), ("forward", 1)]:
            timeline.switch(phase)
            gpu.queued_ms += ms
        timeline.end_step(steps.append)


def test_events_are_read_later_without_waiting(gpu):
    timeline, steps = CudaTimeline(torch.device("cuda")), []
    run_steps(timeline, gpu, 3, steps)
    assert steps == []
    gpu.reached_ms = 17
    run_steps(timeline, gpu, 1, steps)
    assert (len(steps), gpu.waits) == (2, 0)
    timeline.pause()
    assert [(step["forward"], step["backward"]) for step in steps] == [pytest.approx((0.003, 0.005))] * 4


def test_unread_events_are_bounded(gpu):
    timeline, steps = CudaTimeline(torch.device("cuda")), []
    run_steps(timeline, gpu, CudaTimeline.MAX_UNREAD_STEPS + 40, steps)
    assert len(steps) == 40
