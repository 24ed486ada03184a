import pytest
import torch
from torch import nn

from amc_env.tuning.narrow_convolutions import SafeNarrowConvolutions


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("channels", [(1, 12), (3, 3), (5, 24), (24, 5)])
def test_a_strided_pointwise_layer_with_few_channels_gets_the_gradient_that_float64_gives(kind, channels):
    layer, x = kind(*channels, 1, stride=2).to(memory_format=torch.channels_last), torch.randn(32, channels[0], 8, 8)
    with SafeNarrowConvolutions():
        (gradient,) = torch.autograd.grad(layer(x.to(memory_format=torch.channels_last)).square().mean(), layer.weight)
    (expected,) = torch.autograd.grad(layer.double()(x.double()).square().mean(), layer.weight)
    torch.testing.assert_close(gradient, expected.float())
