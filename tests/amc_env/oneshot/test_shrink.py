import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune as torch_prune

from amc_env import EmptyMaskError, InputError, MaskShapeError, UnbalancedMaskError, prune, shrink
from tests.networks import Net, calibrate_norms_, conv, images, unit

X = images(4)


def grouped(kind=nn.Conv2d):
    return nn.Sequential(conv(3, 8), nn.ReLU(), kind(8, 12, 3, groups=4), nn.ReLU(), conv(12, 2))


def zero_outputs(layer, channels):
    if layer.transposed:
        weight = layer.weight.data.unflatten(0, (layer.groups, -1))
        for channel in channels:
            weight[channel // weight.shape[2], :, channel % weight.shape[2]] = 0
    else:
        layer.weight.data[channels] = 0
    layer.bias.data[channels] = 0


def shrunk(model, **options):
    smaller = shrink(model, X[:1], **options)
    torch.testing.assert_close(smaller(X), model(X), atol=1e-5, rtol=1e-4)
    return smaller


def test_a_network_with_no_zeros_is_unchanged():
    model = grouped()
    assert repr(shrunk(model)) == repr(model)


def test_an_unused_channel_is_removed_with_the_channels_that_only_feed_it():
    model = nn.Sequential(conv(3, 6), nn.Tanh(), conv(6, 5), nn.Sigmoid(), conv(5, 2))
    model[4].weight.data[:, 0] = 0
    model[2].weight.data[1:, :2] = 0
    assert [layer.out_channels for layer in shrunk(model)[::2]] == [4, 4, 2]


def test_a_channel_whose_relu_is_inactive_on_the_example_is_kept():
    model = nn.Sequential(conv(3, 4), nn.ReLU(), conv(4, 2))
    model[0].bias.data[0] = -100
    assert shrunk(model)[0].out_channels == 4


@pytest.mark.parametrize(
    ("consumer", "width"), [(lambda: conv(6, 4, 1), 4), (lambda: conv(6, 4, 3), 6), (lambda: unit(6, 4, padding=0), 4)]
)
def test_a_constant_channel_moves_into_the_consumers_offset_unless_the_consumer_pads(consumer, width):
    model = calibrate_norms_(nn.Sequential(conv(3, 6), nn.Sigmoid(), consumer()), images())
    model[0].weight.data[:2] = 0
    assert shrunk(model)[0].out_channels == width


def test_a_residual_channel_is_removed_only_if_it_is_dead_in_every_summand():
    model = Net(lambda s, x: s.c(s.a(x) + s.b(x)), a=conv(3, 6), b=conv(3, 6), c=conv(6, 2))
    zero_outputs(model.a, [0, 1, 2])
    zero_outputs(model.b, [2, 3])
    assert shrunk(model).c.in_channels == 5


def test_a_zero_scale_or_a_multiplied_mask_makes_a_channel_dead():
    model = Net(lambda s, x: s.b(s.n(s.a(x).relu()) * s.mask), a=conv(3, 6), n=nn.BatchNorm2d(6), b=conv(6, 2)).eval()
    model.mask = nn.Buffer(torch.tensor([1.0, 0, 1, 1, 0, 1]).view(6, 1, 1))
    model.n.weight.data[0] = 0
    assert shrunk(model).a.out_channels == 3


def test_masks_from_torch_are_read_and_left_in_the_given_model():
    model = nn.Sequential(conv(3, 8, bias=False), nn.ReLU(), conv(8, 8), nn.ReLU(), conv(8, 2))
    torch_prune.ln_structured(model[0], "weight", 3, n=1, dim=0)
    torch_prune.ln_structured(model[4], "weight", 2, n=1, dim=1)
    smaller = shrunk(model)
    assert [layer.out_channels for layer in smaller[::2]] == [5, 6, 2]
    assert torch_prune.is_pruned(model) and not torch_prune.is_pruned(smaller)
    assert prune(model, X, 0.5)[0].weight.shape[0] == 4


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_fully_masked_convolution_group_is_removed(kind):
    model = grouped(kind)
    zero_outputs(model[2], [3, 4, 5, 0, 7, 11])
    layer = shrunk(model)[2]
    assert (layer.groups, layer.in_channels, layer.out_channels) == (3, 6, 6)


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_dead_channels_are_removed_only_as_far_as_convolution_groups_stay_equal(kind):
    model = grouped(kind)
    zero_outputs(model[2], [0, 1, 4, 8, 9, 11])
    zero_outputs(model[0], [0, 3, 4, 7])
    layer = shrunk(model)[2]
    assert (layer.groups, layer.in_channels, layer.out_channels) == (4, 4, 8)


def test_a_hard_coded_number_of_convolution_groups_is_kept():
    model = Net(lambda s, x: s.b(F.conv2d(s.a(x), s.weight, groups=2)), a=conv(3, 4), b=conv(6, 2))
    model.weight = nn.Parameter(torch.randn(6, 2, 1, 1) * torch.tensor([0.0, 0, 0, 0, 1, 1]).view(6, 1, 1, 1))
    assert shrunk(model).b.in_channels == 4


def test_a_layer_that_is_all_zeros_keeps_one_channel():
    model = nn.Sequential(conv(3, 4), conv(4, 2))
    zero_outputs(model[0], [0, 1, 2, 3])
    assert shrunk(model)[0].out_channels == 1


def test_an_explicit_mask_zeroes_a_channel_after_its_batch_norm():
    model, keep = calibrate_norms_(nn.Sequential(unit(3, 6), conv(6, 2)), images()), torch.tensor([1, 0, 1, 1, 0, 0])
    before = model(X)
    smaller = shrink(model, X, masks={"0.0": keep})
    assert smaller[0][1].num_features == 3 and torch.equal(model(X), before)
    torch.testing.assert_close(smaller(X), model[1](model[0](X) * keep.view(6, 1, 1)))
    assert shrink(model, X, masks={"1.weight": keep.view(1, 6, 1, 1).expand(2, 6, 3, 3)})[1].in_channels == 3


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_each_bad_mask_has_its_own_error_that_names_the_layer(kind):
    model = grouped(kind)
    assert shrink(model, X, masks={"2": [0, 0, 0, *[1, 0, 1] * 3]})[2].groups == 3
    for error, mask in {MaskShapeError: [1] * 5, EmptyMaskError: [0] * 12, UnbalancedMaskError: [0] + [1] * 11}.items():
        with pytest.raises(error, match="mask of 2 "):
            shrink(model, X, masks={"2": mask})
    with pytest.raises(InputError, match="no layer '7'"):
        shrink(model, X, masks={"7": [1]})
