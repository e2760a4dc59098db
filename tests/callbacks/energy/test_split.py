import itertools
import random

import pytest

from litflock.callbacks.energy.objectives import Objective
from litflock.callbacks.energy.split import GpuCosts, Splitter
from litflock.common.errors import UsageError

SLOWDOWNS = {300: 1, 220: 1.06, 150: 1.5}


def linear_gpu(model, fixed, per_sample, idle, sizes=(4, 8, 24)):
    def step(limit, size):
        seconds = (fixed + per_sample * size) * SLOWDOWNS[limit]
        return seconds, seconds * limit

    return GpuCosts(model, {limit: {size: step(limit, size) for size in sizes} for limit in SLOWDOWNS}, idle), step


@pytest.mark.parametrize("models", ["AB", "ABC", "ABA"])
@pytest.mark.parametrize("seed", range(4))
def test_it_equals_a_search_of_every_split(models, seed):
    rng, total = random.Random(seed), 20
    made = [linear_gpu(model, rng.uniform(0, 3), rng.uniform(1, 4), rng.uniform(30, 120)) for model in models]
    outcomes = []
    for sizes in (sizes for sizes in itertools.product(range(1, total), repeat=len(models)) if sum(sizes) == total):
        for choice in itertools.product(SLOWDOWNS, repeat=len(set(models))):
            limits = [choice["ABC".index(model)] for model in models]
            steps = [step(limit, size) for (_, step), limit, size in zip(made, limits, sizes, strict=True)]
            seconds = max(busy for busy, _ in steps)
            joules = sum(
                used + gpu.idle_watts * (seconds - busy) for (gpu, _), (busy, used) in zip(made, steps, strict=True)
            )
            outcomes.append((joules, seconds, set(limits) == {300}))
    fastest = min(seconds for _, seconds, highest in outcomes if highest)

    splitter = Splitter([gpu for gpu, _ in made], total)
    assert splitter.fastest().seconds == pytest.approx(fastest)
    for slowdown in (1.1, 10):
        best = splitter.best(Objective(max_slowdown=slowdown))
        assert best.joules == pytest.approx(min(joules for joules, time, _ in outcomes if time <= slowdown * fastest))
        assert sum(best.batch_sizes) == total and best.seconds <= slowdown * fastest * (1 + 1e-12)


def test_a_large_batch_is_divided_by_speed_and_within_memory():
    fast, slow = (linear_gpu(model, 0, cost, 60, sizes=(512, 4096))[0] for model, cost in (("A", 1), ("B", 3)))
    assert Splitter([fast, slow], 4000).fastest().batch_sizes == [3000, 1000]
    assert Splitter([fast, slow], 8000).fastest().batch_sizes[0] <= 4096
    with pytest.raises(UsageError, match=r"4096 \+ 4096"):
        Splitter([fast, slow], 9000).fastest()
