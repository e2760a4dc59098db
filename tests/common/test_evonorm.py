import pytest
import torch
import torch.nn.functional as F

from litflock.common.errors import UsageError
from litflock.common.evonorm import EvoNorm, EvoNormS0


@pytest.mark.parametrize("kind", [EvoNorm, EvoNormS0])
def test_follows_its_formula(kind):
    layer, x = kind(8, groups=2).double(), 3 * torch.randn(3, 8, 5, 4).double() + 1
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    gate = F.hardsigmoid(x) if kind is EvoNorm else torch.sigmoid(layer.slope.view(8, 1, 1) * x)
    variance = x.view(3, 2, -1).var(2, correction=0).repeat_interleave(4, 1).view(3, 8, 1, 1)
    expected = x * gate / (variance + 1e-5).sqrt() * layer.weight.view(8, 1, 1) + layer.bias.view(8, 1, 1)
    torch.testing.assert_close(layer(x), expected)


def test_large_half_precision_inputs_do_not_overflow():
    x = 1000 * torch.randn(2, 8, 4, 4)
    torch.testing.assert_close(EvoNorm(8)(x.half()).float(), EvoNorm(8)(x), atol=0.02, rtol=0.02)


def test_groups_must_divide_the_channels():
    with pytest.raises(UsageError, match="12 channels"):
        EvoNorm(12)
