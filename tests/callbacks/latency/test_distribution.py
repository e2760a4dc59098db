import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from litflock.callbacks.latency.distribution import Distribution

LEVELS = [0, 1, 50, 95, 99, 100]


def distribution_of(values):
    distribution = Distribution()
    for value in values:
        distribution.add(value)
    return distribution


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.just(0.0) | st.floats(1e-6, 1e4), min_size=1, max_size=70), min_size=1, max_size=3))
def test_merged_percentiles_are_numpys_nearest_rank(ranks):
    whole = Distribution.merged(pickle.loads(pickle.dumps(distribution_of(values))) for values in ranks)
    values = np.concatenate(ranks)
    assert whole.percentiles(LEVELS) == pytest.approx(np.percentile(values, LEVELS, method="inverted_cdf"), rel=0.002)
    assert (whole.count, whole.longest) == (len(values), values.max())
    assert whole.mean == pytest.approx(values.mean())


def test_the_rank_is_rounded_up():
    # 95% of 12 is 11.4, which rounds to the 11th but means the 12th.
    assert distribution_of([0.001] * 11 + [1.0]).summary()["p95_ms"] == 1000


def test_size_does_not_grow_with_the_samples():
    values = np.random.default_rng(0).choice(np.linspace(0.01, 0.02, 50), 20_000).tolist()
    few, many = (len(pickle.dumps(distribution_of(values[:count]))) for count in (1000, 20_000))
    assert many == few


def test_a_duration_past_the_range_is_still_counted():
    distribution = distribution_of([1.0, 1e9])
    assert distribution.percentiles([100])[0] > 6e5
    assert distribution.longest == 1e9
