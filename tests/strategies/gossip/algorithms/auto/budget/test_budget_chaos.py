import pytest
from ranks import CONTEXT  # noqa: F401 (It has the fork server load torch.)

from litflock.scripts.benchmarks.sites.chaos import chaos_round


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "algorithm"), [(1, "auto:budget=0.3"), (4, "auto:budget=0.05,delay=1")])
def test_sites_that_fail_under_a_budget_end_with_one_model(seed, algorithm, tmp_path):
    _, faults = chaos_round(seed, tmp_path, silence=3.0, options={"algorithm": algorithm})
    assert faults == [], "\n".join(log.read_text() for log in tmp_path.glob("*/log.txt"))
