import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from litflock.strategies.gossip.algorithms.auto.budget.basis import Basis
from litflock.strategies.gossip.algorithms.auto.budget.coded_sum import noted_size
from litflock.strategies.gossip.algorithms.auto.budget.schedule import plans_for
from litflock.strategies.gossip.algorithms.auto.budget.tiles import Format

CPU = torch.device("cpu")
seeded = settings(max_examples=30, deadline=None, derandomize=True)


@seeded
@given(st.lists(st.integers(3, 8), max_size=9), st.integers(-9, 4), st.sampled_from([torch.float32, torch.float64]))
def test_a_tile_decodes_to_what_its_sender_took_it_for(bits, exponent, dtype):
    bits = np.array(sorted(bits, reverse=True), dtype=np.int64)
    values = torch.randn(2, len(bits), 32, generator=torch.Generator().manual_seed(0), dtype=dtype) * 10.0**exponent
    values[1, :1] = 0
    message, rounded = Format(bits, CPU).encode(values)
    assert message.dtype == torch.uint8 and message.shape == (2, sum(1 + 4 * each for each in bits))
    assert torch.equal(Format(bits, CPU).decode(message, dtype), rounded)
    # The grid ends at most a tenth short of the largest value, and its points are evenly spread.
    bounds = values.abs().amax(-1) * (0.1 + 1.1 / torch.tensor(2.0**bits - 1))
    assert ((rounded - values).abs().amax(-1) <= bounds).all()


def test_each_bit_halves_the_error():
    values = torch.randn(500, 32, generator=torch.Generator().manual_seed(0))
    errors = [(Format(np.full(500, bits), CPU).encode(values)[1] - values).std() for bits in (3, 4, 5)]
    assert errors[0] < 0.21 and errors[1] < 0.11 and errors[2] < 0.06


@seeded
@given(st.integers(0, 2**31))
def test_a_noted_size_is_never_too_small(size):
    assert size <= noted_size(size) <= 1.001 * size + 1


@seeded
@given(st.integers(0, 1000), st.integers(2, 60), st.integers(1, 7), st.integers(0, 600))
def test_a_plan_fits_and_serves_the_neediest_first(seed, tiles, nodes, size):
    levels = np.random.default_rng(seed).integers(-90, 90, tiles).astype(np.int32)
    parts = [slice(tiles // 2, tiles), slice(0, tiles // 2)]
    plans = plans_for(levels, np.ones(tiles, dtype=np.int32), parts, nodes, size)
    bits = np.zeros(tiles + 1)
    for plan in plans:
        assert not bits[plan.tiles[plan.tiles < tiles]].any() and (np.diff(plan.bits) <= 0).all()
        bits[plan.tiles] = plan.bits
    spent = sum(1 + 4 * each for plan in plans for each in plan.bits)
    assert spent <= size and (spent > size - 13 or (bits[:-1] == 8).all())
    for part in parts:
        assert (np.diff(bits[part][np.argsort(-levels[part], kind="stable")]) <= 0).all()


def test_a_tile_that_has_waited_long_overtakes_a_larger_one():
    levels, whole = np.array([40, 0], dtype=np.int32), [slice(0, 2)]
    firsts = [plans_for(levels, np.array([1, age], dtype=np.int32), whole, 1, 13)[0].tiles.item() for age in (4, 16)]
    assert firsts == [0, 1]


def learnt(shape, gradients, noise=0.0):
    basis, state = Basis("p", shape), {}
    basis.start(state, gradients)
    basis.arrange(state, CPU)
    for turn, gradient in enumerate(gradients):
        basis.observe(state, basis.to_tiles(state, gradient.reshape(1, -1))[0], turn)
    for name in [name for name in state if name.endswith("products")]:
        state[name] *= 1 + noise * torch.randn_like(state[name])
    basis.turn(state)
    basis.arrange(state, CPU)
    return basis, state


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (1, 40), (7, 3), (131, 10), (6, 1, 5, 5), (9, 260, 3), (600, 450)])
def test_the_bases_lose_nothing(shape):
    torch.manual_seed(0)
    basis, state = learnt(shape, torch.randn(2, *shape, dtype=torch.float64))
    rows = torch.randn(2, math.prod(shape), dtype=torch.float64)
    torch.testing.assert_close(basis.from_tiles(state, basis.to_tiles(state, rows)), rows)


def of_low_rank(count):
    torch.manual_seed(0)
    factors = torch.randn(16, 3), torch.randn(16, 4), torch.randn(9, 2)
    return torch.einsum("nabc,oa,ib,kc->noik", torch.randn(count, 3, 4, 2), *factors)


def test_a_gradient_of_low_rank_gathers_in_the_first_tiles():
    *_, unseen = gradients = of_low_rank(9)
    basis, state = learnt((16, 16, 3, 3), gradients[:-1])
    energies = basis.to_tiles(state, unseen.reshape(1, -1))[0].square().sum(1)
    assert len(energies) == 72 and energies[:2].sum() > 0.99 * energies.sum()


def test_machines_that_round_otherwise_learn_the_same_bases():
    """Most directions have no variance here, so that plain eigenvectors would be arbitrary."""
    (_, ours), (_, theirs) = (learnt((16, 16, 3, 3), of_low_rank(2), noise) for noise in (0, 1e-15))
    for name in (name for name in ours if not name.endswith("products")):
        torch.testing.assert_close(theirs[name], ours[name], rtol=0, atol=1e-6)
