import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from litflock.strategies.gossip.site.streams import numpy_state, set_numpy_state


@pytest.fixture(autouse=True)
def numpy_as_it_was():
    generator, state = np.random.get_bit_generator(), np.random.get_state()
    yield
    np.random.set_bit_generator(generator)
    np.random.set_state(state)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 2**32 - 1), st.sampled_from([0, 1, 2, 311, 624]), st.sampled_from(["rand", "randn", "bytes"]))
def test_numpy_goes_on_from_a_saved_state_as_if_nothing_had_come_between(seed, count, draw):
    np.random.seed(seed)
    reference = np.random.RandomState(seed)
    for source in (np.random, reference) if count else ():
        getattr(source, draw)(count)
    state = numpy_state()
    assert (state == seed) == (count == 0)
    np.random.randn(3)
    set_numpy_state(state)
    assert np.random.randn(5).tolist() == reference.randn(5).tolist()


@pytest.mark.filterwarnings("ignore:get_state and legacy")
@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_a_generator_that_the_user_has_installed_is_saved_whole(kind):
    np.random.set_bit_generator(kind(5))
    state = numpy_state()
    first = np.random.rand(3).tolist()
    set_numpy_state(state)
    assert np.random.rand(3).tolist() == first
