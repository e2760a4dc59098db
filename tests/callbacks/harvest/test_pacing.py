import pytest

from litflock.callbacks.harvest.pacing import WINDOW, Pacer, Step


def feed(pacer, steps, seconds, **gaps):
    for _ in range(steps):
        pacer.record(Step(seconds, gaps))


def measured():
    pacer = Pacer(warmup_steps=100, measure_steps=100, max_slowdown=1.1)
    feed(pacer, 100, 9.0, wait=8.0)
    feed(pacer, 30, 5.0, wait=4.0, rare=1.0)
    feed(pacer, 69, 1.0, wait=0.5)
    assert pacer.budget("wait") == 0
    feed(pacer, 1, 1.0, wait=0.5)
    return pacer


def test_a_gap_is_the_median_of_the_measured_steps():
    pacer = measured()
    assert (pacer.budget("wait"), pacer.budget("rare"), pacer.budget("new")) == (0.45, 0, 0)


def live(pacer, windows, base=1.0, cost=0.0):
    """Steps that take longer by `cost` for each second of harvest. Returns their mean time."""
    times = []
    for _ in range(windows * WINDOW):
        times.append(base + cost * pacer.budget("wait"))
        pacer.record(Step(times[-1], {"wait": base / 2}))
    return sum(times) / len(times)


def test_it_backs_off_and_recovers():
    pacer = measured()
    live(pacer, 3, cost=0.2)
    assert (pacer.share, pacer.back_offs) == (1, 0)
    live(pacer, 2, cost=0.4)
    assert (pacer.share, pacer.back_offs) == (0.5, 1)
    live(pacer, 2)
    assert pacer.share == 1


def test_a_slowdown_from_elsewhere_renews_the_measurement_and_costs_no_harvest():
    pacer = measured()
    live(pacer, 4, base=2.0)
    assert (pacer.budget("wait"), pacer.back_offs) == (pytest.approx(0.9), 0)


@pytest.mark.parametrize("cost", [0.3, 0.5, 1.0, 2.0, 10.0])
def test_in_the_long_run_the_foreground_keeps_within_the_limit(cost):
    assert live(measured(), 1000, cost=cost) < 1.1
