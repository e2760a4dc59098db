import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from litflock.strategies.gossip.algorithms.compression import Quantized, Sign, Sparse, TopK, pack_bits, unpack_bits

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
CODECS = [Quantized(8), Quantized(3), Sign(), TopK(0.1), Sparse(4), Sparse(8), Sparse(16), Sparse(32)]


def sample(size, seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.randn(2, size, generator=random) * torch.randn(2, size, generator=random).mul(2).exp()


def through(codec, values):
    payload = codec.encode(values)
    assert payload.dtype == torch.uint8
    return codec.decode(payload, values)


def plain(codec, row):
    """What each code should deliver, value by value."""
    result = np.zeros_like(row)
    if isinstance(codec, TopK):
        kept = np.argsort(-np.abs(row))[: math.ceil(codec.fraction * len(row))]
        result[kept] = row[kept]
    elif isinstance(codec, Sparse):
        groups = math.ceil(len(row) / codec.group)
        winners = [first + groups * np.abs(row[first::groups]).argmax() for first in range(groups)]
        for start in range(0, groups, 128):
            block = winners[start : start + 128]
            powers = np.floor(np.log2(np.abs(row[block]) / 0.75))
            result[block] = np.sign(row[block]) * 2**powers * (powers > powers.max() - (128 // codec.group - 1))
    else:
        for start in range(0, len(row), 128):
            block = row[start : start + 128]
            if isinstance(codec, Sign):
                result[start : start + 128] = np.sign(block) * np.abs(block).mean()
            else:
                spacing = np.abs(block).max() / (2 ** (codec.bits - 1) - 1)
                result[start : start + 128] = np.rint(block / spacing) * spacing
    return result


@pytest.mark.parametrize("codec", CODECS, ids=repr)
@quick
@given(size=st.integers(1, 5000), seed=st.integers(0, 99))
def test_codes_deliver_what_they_promise_and_shrink_the_error(codec, size, seed):
    values = sample(size, seed)
    decoded = through(codec, values)
    for row, result in zip(values.double().numpy(), decoded.numpy(), strict=True):
        # A value on the very edge between two levels may round either way in float32.
        assert (~np.isclose(result, plain(codec, row), rtol=1e-5, atol=0)).sum() <= size // 1000
    assert ((values - decoded).norm(dim=1) < values.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("codec", "size"),
    [
        (Quantized(8), 483 * (4 + 128)),
        (Quantized(3), 483 * (4 + 48)),
        (Sign(), 483 * (4 + 16)),
        (TopK(0.01), 618 * 8),
        (Sparse(8), 7714 + 61),
        (Sparse(16), 3857 + 31),
    ],
    ids=repr,
)
def test_a_lenet_is_really_packed(codec, size):
    assert codec.encode(sample(61_706)).shape == (2, size)


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_zeros_no_rows_other_dtypes_and_divergence(codec):
    assert not through(codec, torch.zeros(2, 300)).any()
    assert through(codec, torch.zeros(0, 300)).shape == (0, 300)
    assert torch.equal(through(codec, sample(300).double()), through(codec, sample(300)).double())
    assert through(codec, sample(300).bfloat16()).dtype == torch.bfloat16
    assert through(codec, sample(300) * 1e-41).abs().max() < 1e-36
    assert not through(codec, torch.full((1, 300), math.nan)).isfinite().all()


@pytest.mark.parametrize("group", [4, 8, 16, 32])
def test_a_relayed_sparse_change_gains_no_error(group):
    once = through(Sparse(group), sample(3000))
    assert torch.equal(through(Sparse(group), once), once)


@pytest.mark.parametrize("bits", range(1, 9))
def test_bits_survive_packing(bits):
    codes = torch.randint(2**bits, (3, 2, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    packed = pack_bits(codes, bits)
    assert packed.shape == (3, 2, 8 * bits) and torch.equal(unpack_bits(packed, bits), codes)


@pytest.mark.gpu
@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_codes_agree_on_a_gpu(codec):
    torch.testing.assert_close(through(codec, sample(1000).cuda()).cpu(), through(codec, sample(1000)))
