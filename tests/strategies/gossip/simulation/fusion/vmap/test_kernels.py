"""The float32 kernels against torch's own functions in float64."""

import pytest
import torch
from fusion_reference import needs_gcc, threads
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from litflock.strategies.gossip.simulation.fusion.vmap import kernels

pytestmark = [
    needs_gcc,
    pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX2"),
]
quickly = settings(max_examples=40, deadline=None, derandomize=True)
# Around the kernels' tiles of 6 x 16, and past the 256 terms that they sum at a time.
sizes = st.sampled_from([1, 2, 5, 6, 7, 8, 16, 17, 24, 33, 256, 270])
lengths = st.sampled_from([1, 3, 8, 16, 19, 32, 128])


@pytest.fixture(autouse=True, scope="module")
def also_where_torch_has_wider_vectors():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
        yield


def outputs_and_gradients(function, inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    output = function(*leaves)
    direction = torch.arange(output.numel(), dtype=torch.float64).cos().view(output.shape).to(output.dtype)
    return output, *torch.autograd.grad(output, leaves, direction)


def assert_matches(kernel, reference, *inputs):
    found = outputs_and_gradients(kernel, inputs)
    for got, wanted in zip(found, outputs_and_gradients(reference, [each.double() for each in inputs]), strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=5e-6 * max(wanted.abs().max().item(), 1))
    with threads(3):
        assert all(map(torch.equal, found, outputs_and_gradients(kernel, inputs)))


@quickly
@given(sizes, sizes, sizes, st.booleans(), st.booleans())
def test_linear(rows, width, height, has_bias, is_flipped):
    torch.manual_seed(0)
    inputs = torch.randn(rows, width).expand(3, -1, -1) if is_flipped else torch.randn(3, rows, width + 2)[..., 2:]
    weight = torch.randn(3, width, height).mT if is_flipped else torch.randn(3, height, width)
    assert_matches(
        lambda x, w, b=None: kernels.linear(x, w, b),
        lambda x, w, b=None: x @ w.mT + (0 if b is None else b[:, None]),
        inputs,
        weight,
        *[torch.randn(3, height + 1)[:, 1:]] * has_bias,
    )


@quickly
@given(lengths, lengths, st.sampled_from([4, 16, 20]), st.sampled_from(["none", "causal", "bool", "keys", "added"]))
def test_attention(queries, keys, width, masking):
    torch.manual_seed(0)
    query, (key, value) = torch.randn(2, queries, 3, width).transpose(1, 2), torch.randn(2, 2, 3, keys, width)
    # Some queries may see no key.
    mask = {
        "bool": torch.rand(queries, keys) < 0.3,
        "keys": torch.rand(2, 1, 1, keys) < 0.7,
        "added": torch.randn(2, 3, queries, keys),
    }.get(masking)
    is_causal, scale = masking == "causal", 0.7 if masking == "keys" else None

    def reference(*inputs):
        own = mask.to(inputs[0].dtype) if masking == "added" else mask
        return F.scaled_dot_product_attention(*inputs, own, is_causal=is_causal, scale=scale)

    assert_matches(lambda *inputs: kernels.attention(*inputs, mask, is_causal, scale), reference, query, key, value)
    # A later dropout draws its mask in memory order.
    if queries > 1:
        assert (
            kernels.attention(query, key, value, mask, is_causal, scale).stride()
            == reference(query, key, value).stride()
        )


def test_gelu_is_exact_to_float32_over_its_whole_range():
    values = torch.cat([torch.linspace(-20, 20, 100_001), torch.tensor([-1e30, 1e30, 0.0, 1e-30])])
    for got, wanted in zip(
        *(outputs_and_gradients(*pair) for pair in [(kernels.gelu, [values]), (F.gelu, [values.double()])]), strict=True
    ):
        torch.testing.assert_close(got.double(), wanted, rtol=1e-6, atol=5e-7)


@quickly
@given(sizes, sizes.filter(lambda width: width > 2))
def test_layer_norm(rows, width):
    torch.manual_seed(0)
    assert_matches(
        lambda x, w, b: kernels.layer_norm(x, w, b, 1e-3),
        lambda x, w, b: F.layer_norm(x, [width], eps=1e-3) * w[:, None] + b[:, None],
        torch.randn(3, width, rows).mT + 3,
        *torch.randn(2, 3, width),
    )


@quickly
@given(sizes, st.sampled_from([64, 67, 256, 5003]), st.sampled_from([-100, 1]), st.sampled_from([1, 40]))
def test_cross_entropy(rows, classes, ignored, spread):
    torch.manual_seed(0)
    scores, targets = spread * torch.randn(rows, classes), torch.randint(1, classes, [rows])
    scores[:, 0], targets[1::3] = -torch.inf, ignored
    assert_matches(
        lambda x: kernels.cross_entropy(x, targets, ignored),
        lambda x: F.cross_entropy(x, targets, ignore_index=ignored, reduction="none"),
        scores,
    )


def test_a_nan_is_passed_on():
    values = torch.randn(2, 1, 9, 8)
    values[0, 0, 4, 3] = torch.nan
    clean = torch.randn_like(values)
    assert kernels.cross_entropy(values.flatten(1), torch.tensor([0, 0]), -100).isnan().tolist() == [True, False]
    assert kernels.gelu(values).isnan().equal(values.isnan())
    assert kernels.attention(clean, values, clean, None, False, None).isnan().flatten(1).all(1).tolist() == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    "refused",
    [
        lambda x: kernels.gelu(x.double()),
        lambda x: kernels.cross_entropy(torch.ones(2, 64), torch.tensor([0, 64]), -100),
        lambda x: kernels.cross_entropy(torch.ones(2, 64), torch.tensor([0, -1]), -100),
        lambda x: kernels.cross_entropy(torch.ones(2, 64), torch.tensor([0, 1], dtype=torch.uint8), -100),
        lambda x: kernels.gelu(x.mT),
        lambda x: kernels.gelu(x[:0]),
        lambda x: kernels.linear(x[0], torch.ones(2, 4, 9), None),
        lambda x: kernels.layer_norm(x, x[:, 0], x[:, 0], 1e-5),
        lambda x: kernels.attention(x, x[:, :1], x[:, :1], None, False, None),
        lambda x: kernels.attention(*[torch.ones(1, 1, 129, 8)] * 3, None, False, None),
        lambda x: kernels.attention(x, x, x, torch.ones(5, 4), False, None),
        lambda x: kernels.attention(x, x, x, torch.ones(5, 5, requires_grad=True), False, None),
    ],
)
def test_what_a_kernel_would_get_wrong_is_left_to_torch(refused):
    assert refused(torch.ones(2, 2, 5, 8)) is None
