"""The C kernel against torch's convolution and pooling."""

import math

import pytest
import torch
import torch.nn.functional as F
from fusion_reference import assert_matches_loop, needs_gcc, threads
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from litflock.common.cache import cache_folder
from litflock.lit_models.networks import build_network
from litflock.strategies.gossip.execution import compiler
from litflock.strategies.gossip.execution.fx import FusedNetwork
from litflock.strategies.gossip.execution.fx.pooled_convolution import pooled_conv2d


def ours(input, weight, bias, padding):
    return pooled_conv2d((input, weight, bias, 1, padding, 1, 1), 2)


def torchs(input, weight, bias, padding):
    each = zip(input, weight, [None] * len(input) if bias is None else bias, strict=True)
    return torch.stack([F.max_pool2d(F.conv2d(*one, padding=padding), 2) for one in each])


def results(function, tensors, padding, direction=None):
    output = function(*tensors, padding)
    direction = torch.ones_like(output) if direction is None else direction(output)
    return output, torch.autograd.grad(output, [each for each in tensors if each is not None], direction)


def is_compiled(output):
    return "PooledConvolution" in output.grad_fn.name()


def lenet_layer():
    shapes = (3, 40, 6, 14, 14), (3, 16, 6, 5, 5), (3, 16)
    return [torch.randn(shape, generator=torch.manual_seed(0)).requires_grad_() for shape in shapes]


@needs_gcc
@pytest.mark.parametrize(
    ("filters", "dtype"),
    [
        ((6, 1, 5, 5), torch.float32),
        ((16, 6, 5, 5), torch.float32),
        ((20, 10, 3, 3), torch.float32),
        ((3, 3, 2, 7), torch.float64),
        ((11, 5, 4, 1), torch.float64),
    ],
    ids=str,
)
@settings(derandomize=True, deadline=None, database=None, max_examples=15)
@given(st.integers(1, 3), st.integers(1, 35), st.tuples(*[st.integers(8, 13)] * 2), st.tuples(*[st.integers(0, 3)] * 2))
def test_equals_torch_exactly_on_whole_numbers_and_so_on_ties(filters, dtype, nodes, batch, image, padding):
    def whole(*shape):
        return torch.randint(-2, 3, shape, generator=torch.manual_seed(math.prod(shape))).to(dtype)

    # Odd batches come transposed and without a bias.
    input = whole(nodes, batch, filters[1], *image) if batch % 2 == 0 else whole(nodes, batch, filters[1], *image).mT
    bias = whole(nodes, filters[0]).requires_grad_() if batch % 2 == 0 else None
    tensors = input.requires_grad_(), whole(nodes, *filters).requires_grad_(), bias
    found, expected = (results(each, tensors, padding, lambda out: whole(*out.shape)) for each in (ours, torchs))
    assert is_compiled(found[0])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_nan_passes_through_the_pooling():
    input, weight, bias = (each.detach() for each in lenet_layer())
    input[1, 2, 3, 13, 13] = math.nan
    found = ours(input, weight, bias, 0).isnan()
    assert found.sum() == 16 and torch.equal(found, torchs(input, weight, bias, 0).isnan())


@needs_gcc
def test_the_bits_do_not_depend_on_the_threads():
    alone = results(ours, lenet_layer(), 0)
    with threads(3):
        torch.testing.assert_close(results(ours, lenet_layer(), 0), alone, rtol=0, atol=0)


@needs_gcc
def test_a_lenet_node_is_worth_fusing_alone():
    assert FusedNetwork(build_network("lenet5")).group_size(torch.zeros(1, 32, 1, 28, 28), True) == 1


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": "same"}, {"kernel_size": 9}], ids=str
)
def test_other_convolutions_are_left_to_torch(options):
    network = nn.Sequential(nn.Conv2d(2, 4, **{"kernel_size": 3, **options}), nn.ReLU(), nn.MaxPool2d(2))
    assert_matches_loop(network.double(), torch.randn(2, 3, 2, 12, 12).double())


def forget_kernels():
    compiler.compiled.cache_clear()
    compiler.can_compile.cache_clear()


@pytest.fixture
def fresh_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    forget_kernels()
    yield
    forget_kernels()


@pytest.mark.parametrize("trouble", ["turned off", "no gcc", "broken gcc"])
def test_without_the_kernel_torch_gives_the_same(fresh_compiler, tmp_path, monkeypatch, caplog, trouble):
    monkeypatch.setenv(*(("LITFLOCK_KERNELS", "0") if trouble == "turned off" else ("PATH", str(tmp_path))))
    if trouble == "broken gcc":
        (tmp_path / "gcc").write_text("#!/bin/sh\necho In file: >&2; echo error: no stdint.h >&2; exit 1")
        (tmp_path / "gcc").chmod(0o700)
    found = results(ours, lenet_layer(), 0)
    assert not is_compiled(found[0]) and ("no stdint.h" in caplog.text) == (trouble == "broken gcc")
    torch.testing.assert_close(found, results(torchs, lenet_layer(), 0), rtol=1e-3, atol=1e-3)


@needs_gcc
def test_the_cache_is_used_and_is_not_needed(fresh_compiler, tmp_path, monkeypatch):
    assert is_compiled(ours(*lenet_layer(), 0))
    (kept,) = cache_folder("kernels").iterdir()
    stamp = kept.stat().st_ino
    for cache in (tmp_path, kept):
        forget_kernels()
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        assert is_compiled(ours(*lenet_layer(), 0))
    assert kept.stat().st_ino == stamp
