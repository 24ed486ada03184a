import pytest
import torch
from torch import nn

from amc_env.tuning.module_features import last_feature_module, regression_error
from amc_env.tuning.muon import Muon, orthogonalise
from tests.networks import Net, images, small_resnet


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e20])
def test_an_update_has_the_gradients_singular_vectors_and_nearly_equal_singular_values(shape, scale):
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    update = orthogonalise(scale * u * torch.logspace(0, -1.5, 8) @ v)
    values = u.T @ update @ v.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-3, rtol=0)
    assert values.diag().max() < 1.8 * values.diag().min() and float(update.square().mean()) == pytest.approx(1)


def test_it_steps_in_the_direction_of_pytorchs_muon_and_is_adam_for_vectors():
    ours, theirs = ([torch.zeros(shape, requires_grad=True) for shape in ((16, 24), (5,))] for _ in range(2))
    optimizers = [
        Muon({"params": [tensor], "lr": 0.1, "is_matrix": tensor.ndim > 1} for tensor in ours),
        torch.optim.Muon(theirs[:1], 0.1, weight_decay=0, momentum=0.9),
        torch.optim.Adam(theirs[1:], 0.1, (0.9, 0.99)),
    ]
    for _ in range(4):
        for first, second in zip(ours, theirs, strict=True):
            first.grad = torch.randn(first.shape)
            second.grad = first.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.cosine_similarity(ours[0].flatten(), theirs[0].flatten(), 0) > 0.99
    torch.testing.assert_close(ours[1], theirs[1])


def test_the_feature_loss_takes_the_map_before_the_pooling_and_ignores_the_channels_order():
    assert last_feature_module(small_resnet(), small_resnet(), lambda model: model.eval()(images(2))) == "2"
    theirs = torch.randn(64, 4, 8, 8)
    assert regression_error(3 * theirs.flip(1) + 1, theirs) < 1e-4
    assert float(regression_error(theirs[:, :3], theirs)) == pytest.approx(1 / 4, abs=0.02)


def test_the_feature_loss_skips_nested_tensors_and_regresses_a_signal_over_its_channels():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    model = Net(
        lambda m, x, pad: m.last(m.encoder(x, src_key_padding_mask=pad)[:, 0]), encoder=encoder, last=nn.Linear(8, 2)
    )
    inputs = torch.randn(2, 5, 8), torch.arange(5).expand(2, 5) > 2
    assert last_feature_module(model.eval(), model, lambda network: network(*inputs)) == "encoder"
    signal = torch.randn(8, 4, 500)
    assert regression_error(signal.flip(1), signal) < 1e-4
