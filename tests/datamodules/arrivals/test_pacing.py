import itertools
import pickle

import numpy as np
import pytest
from scipy import stats
from virtual_time import Clock, SlowModule, quiet_trainer, slow_loader

from litflock.callbacks import LatencyProfiler
from litflock.callbacks.latency.records import RequestRecord
from litflock.common.errors import UsageError
from litflock.datamodules.arrivals import Arrivals, PacedLoader


def first_gaps(arrivals, count):
    return list(itertools.islice(arrivals.gaps(), count))


def serve(arrivals, service, requests):
    clock, record = Clock(), RequestRecord()
    loader = PacedLoader([None], arrivals, requests, warmup=0, clock=clock, sleep=clock.sleep)
    for _ in loader:
        clock.sleep(service)
        record.add(loader.request, clock())
    return record


def predict(arrivals, requests, forward_delays=(), warmup=2):
    """Each request is served in 20 ms, of which forward is 11."""
    clock = Clock()
    profiler = LatencyProfiler(0, clock=clock)
    loader = PacedLoader(slow_loader(clock, 3), arrivals, requests, warmup, clock=clock, sleep=clock.sleep)
    quiet_trainer(profiler).predict(SlowModule(clock, forward_delays=forward_delays), loader)
    return profiler.reports["predict"]


def test_poisson_gaps_are_exponential_and_seeded():
    gaps = first_gaps(Arrivals("poisson", 20, seed=1), 5000)
    assert stats.kstest(gaps, "expon", args=(0, 0.05)).pvalue > 0.01
    assert gaps == first_gaps(pickle.loads(pickle.dumps(Arrivals("poisson", 20, seed=1))), 5000)
    assert gaps != first_gaps(Arrivals("poisson", 20, seed=2), 5000)


@pytest.mark.parametrize("arrivals", [Arrivals("poisson", 5), Arrivals("uniform", 5), Arrivals(trace=[0.1, 0.3])])
def test_another_rate_keeps_the_pattern(arrivals):
    assert first_gaps(arrivals.at_rate(10), 9) == pytest.approx(np.array(first_gaps(arrivals, 9)) / 2)


def test_the_mean_wait_is_that_of_an_md1_queue():
    record = serve(Arrivals("poisson", 70, seed=0), 0.01, 100_000)
    assert record.queueing.mean == pytest.approx(0.7 * 0.01 / (2 * (1 - 0.7)), rel=0.06)
    assert record.load == pytest.approx(0.7, rel=0.02)
    assert not record.overloaded


def test_a_stall_counts_against_the_requests_behind_it():
    forward = [5.0, 0.011] + [0.011] * 4 + [1.011] + [0.011] * 95  # the first is in the warm-up
    report = predict(Arrivals("uniform", 20), 102, forward)
    service, waits = np.array(forward[2:]) + 0.009, [0.0]
    for seconds in service[:-1]:  # Lindley's recursion
        waits.append(max(0.0, waits[-1] + seconds - 0.05))
    assert np.count_nonzero(waits) == 33
    for name, values in [("latency", waits + service), ("queueing", np.array(waits)), ("service", service)]:
        figures = report["requests"][name]
        assert figures["p95_ms"] == pytest.approx(1e3 * np.percentile(values, 95, method="inverted_cdf"), rel=0.002)
        assert figures["mean_ms"] == pytest.approx(1e3 * values.mean())
    assert report["phases"]["data"]["max_ms"] == pytest.approx(7)
    assert report["batches_per_second"] == pytest.approx(100 / 5.02)
    assert not report["requests"]["overloaded"]


def test_a_closed_loop_has_no_queue():
    report = predict(Arrivals("poisson", 0), 12)
    assert report["requests"]["latency"]["p99_ms"] == pytest.approx(20)
    assert (report["requests"]["queueing"]["max_ms"], report["requests"]["load"]) == (0, None)
    assert report["batches_per_second"] == pytest.approx(50)


def test_a_growing_queue_is_warned_of():
    report = predict(Arrivals("uniform", 60), 42)
    assert report["notes"][0].startswith("The queue grows without bound: requests come 1.20 times as fast")


def test_a_short_trace_repeats_and_says_so():
    clock = Clock()
    with pytest.warns(UserWarning, match="2 gaps for 5 requests, so it repeats"):
        loader = PacedLoader("x", Arrivals(rps=9, trace=[1, 0.5]), 5, 0, clock=clock, sleep=clock.sleep)
    assert [clock() for _ in loader] == [1, 1.5, 2.5, 3, 4]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Arrivals(rps=-1), "negative"),
        (lambda: Arrivals(rps=float("nan")), "not finite"),
        (lambda: Arrivals("bursty", 1), "Unknown arrivals 'bursty'"),
        (lambda: Arrivals("closed", 3), "have no rate"),
        (lambda: Arrivals(trace=[]), "is empty"),
        (lambda: PacedLoader([1], Arrivals(), requests=5), "5 requests leave nothing to measure after 10 warm-up"),
        (lambda: list(PacedLoader(iter([1]), Arrivals(), 20)), "no batches left"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(UsageError, match=message):
        build()
