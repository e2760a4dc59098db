import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from litflock.common.errors import UsageError
from litflock.common.messages import MalformedMessageError, decode, encode

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
KEYS = SCALARS | st.tuples(SCALARS, SCALARS)
VALUES = st.recursive(
    SCALARS | st.sets(KEYS, max_size=3),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(VALUES)
def test_plain_values_arrive_as_they_were(value):
    assert decode(encode(value)) == value


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64, torch.int64, torch.complex128])
def test_tensors_arrive_whatever_their_layout(dtype):
    whole = torch.arange(12).view(3, 4).to(dtype)
    sent = [whole.T, whole[1, 1], whole[:0], whole[:1].expand(5, 4)]
    for before, after in zip(sent, decode(encode(sent)), strict=True):
        assert after.dtype == dtype and torch.equal(before, after)


def test_arrays_and_paths_keep_their_types():
    array, scalar, path = decode(encode((np.arange(6.0).reshape(2, 3).T, np.float32(1.5), Path("a/b"))))
    assert array.tolist() == [[0, 3], [1, 4], [2, 5]] and type(scalar) is np.float32 and path == Path("a/b")


def test_a_view_takes_nothing_else_of_its_buffer_along():
    whole = torch.tensor([1.0, 123456.0], dtype=torch.float64)
    assert whole[1].numpy().tobytes() not in encode(whole[:1]).numpy().tobytes()


def test_an_object_is_refused_by_name():
    with pytest.raises(UsageError, match="A Generator cannot pass between processes"):
        encode({"state": torch.Generator()})


def test_a_pickle_is_not_opened():
    with pytest.raises(MalformedMessageError):
        decode(torch.frombuffer(bytearray(pickle.dumps({"a": 1})), dtype=torch.uint8))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.data())
def test_a_damaged_message_is_refused_or_still_plain(data):
    message = encode({"weights": torch.ones(2, 3), 4: ("text", [np.zeros(2), b"ab"])})
    with pytest.raises(MalformedMessageError):
        decode(message[: data.draw(st.integers(0, len(message) - 1))])
    message[data.draw(st.integers(0, len(message) - 1))] = data.draw(st.integers(0, 255))
    try:
        value = decode(message)
    except MalformedMessageError:
        return
    assert len(encode(value)) > 0
