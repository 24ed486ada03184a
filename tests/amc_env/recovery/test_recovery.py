import copy

import pytest
import torch
from torch import nn

from amc_env import analyze, prune
from amc_env.data.batch import Batch
from amc_env.recovery import refit
from amc_env.recovery.pruner import Pruner
from models.networks.resnet import BasicBlock
from tests.networks import blobs, calibrate_norms_, conv, head, images, random_network, unit


def pruner_for(model, samples, **options):
    return Pruner(analyze(model, samples), Batch((samples,)), "elimination", **options)


def proxy_refit(pruner, widths):
    return pruner.proxy_refit(pruner.plan(widths))


def full_refit(pruner, widths, **options):
    return pruner.refit(pruner.plan(widths), **options)


def error(pruned, model, x):
    with torch.no_grad():
        expected = model(x)
        return float((pruned(x) - expected).norm() / (expected - expected.mean(0)).norm())


def labelled(x):
    return x, torch.zeros(len(x))


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, lambda n: nn.BatchNorm2d(n, affine=False), nn.Identity])
@pytest.mark.parametrize("bias", [True, False])
def test_duplicate_channels_are_found_and_their_removal_is_fully_repaired(norm, bias):
    model = nn.Sequential(conv(3, 8), nn.ReLU(), conv(8, 6, bias=bias), norm(6))
    model[0].weight.data[1::2], model[0].bias.data[1::2] = 2 * model[0].weight[::2], 2 * model[0].bias[::2]
    model, x = calibrate_norms_(model, images()), images(seed=1)
    assert error(prune(model, x, 0.5), model, x) > 0.3
    assert error(prune(model, x, 0.5, data=labelled(images(256))), model, x) < 0.01
    proxy = proxy_refit(pruner_for(model, images(256)), [4])
    assert error(proxy.network, model, x) < 0.01


@pytest.mark.parametrize("seed", range(6))
def test_the_module_equals_the_folded_network_that_was_scored(seed):
    model, x = random_network(seed), images(16, seed=1)
    analysis = analyze(model, x)
    pruner, widths = pruner_for(model, images(200)), [w * 2 // 3 for w in analysis.widths]
    for recovered in (proxy_refit(pruner, widths), full_refit(pruner, widths)):
        torch.testing.assert_close(recovered.as_module(model)(x), recovered.network(x), atol=2e-4, rtol=1e-3)
    assert error(full_refit(pruner, widths).network, model, x) < error(prune(model, x, 2 / 3), model, x)


def test_the_full_refit_beats_the_proxy_refit_which_beats_no_refit(trained, data):
    x = blobs(200, seed=3)[0]
    analysis = analyze(trained, x)
    pruner, widths = pruner_for(trained, data[0]), [width // 2 for width in analysis.widths]
    networks = [full_refit(pruner, widths).network, proxy_refit(pruner, widths).network, prune(trained, x, 0.5)]
    full, proxy, none = (error(network, trained, x) for network in networks)
    assert full < proxy < 0.7 * none


def test_keeping_everything_changes_no_weight(trained, data):
    torch.testing.assert_close(
        prune(trained, data[0], 1.0, data=data).state_dict(), trained.state_dict(), atol=0, rtol=0
    )


def test_the_refitted_norms_hold_true_statistics_so_training_starts_from_the_same_network(trained, data):
    pruned = prune(trained, data[0], {"2.conv1": 0.25, "2.conv2": 0.5}, data=data)
    seen = []
    pruned[2].bn2.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    pruned(data[0])
    torch.testing.assert_close(pruned[2].bn2.running_mean, seen[0].mean((0, 2, 3)), atol=1e-2, rtol=1e-2)
    torch.testing.assert_close(pruned[2].bn2.running_var, seen[0].var((0, 2, 3)), atol=1e-3, rtol=1e-2)


def test_a_block_repairs_the_error_in_its_shortcut():
    """The last block adds nothing in the original, so any gain from refitting it is a repair."""
    model = calibrate_norms_(
        nn.Sequential(unit(3, 4), BasicBlock(4, 4, 1, "project"), BasicBlock(4, 4, 1, "project")), images()
    )
    model[2].bn2.weight.data.zero_()
    model[2].bn2.bias.data.zero_()
    x = images(seed=1)
    pruned = prune(model, x, {"1.conv1": 0.25}, data=labelled(images(512)))
    assert error(pruned, model, x) < 0.99 * error(pruned[:2], model, x)


def test_dead_scales_and_subnormal_weights_do_not_reach_the_result(trained, data):
    model = copy.deepcopy(trained)
    model[2].bn2.weight.data[:3] = torch.tensor([0, 1e-42, -1e-20])
    model[2].conv2.weight.data[:, 0] = 1e-41
    model[2].bn1.weight.data[:2] = 0
    pruned = prune(model, data[0], 0.75, data=data)
    weight = pruned[2].conv2.weight
    assert weight.abs().max() < 100 and not ((weight != 0) & (weight.abs() < 1e-37)).any()
    assert error(pruned, model, data[0]) < 0.3


def test_a_layer_that_cannot_be_solved_is_rescaled(monkeypatch):
    monkeypatch.setattr(refit, "can_refit", lambda layer, network: False)
    model, x = calibrate_norms_(nn.Sequential(unit(3, 16), conv(16, 8), nn.BatchNorm2d(8)), images()), images(256)
    outputs, expected = prune(model, x, 0.5, data=labelled(x))(x), model(x)
    for moment in (torch.mean, torch.var):
        torch.testing.assert_close(moment(outputs, (0, 2, 3)), moment(expected, (0, 2, 3)), atol=1e-3, rtol=1e-2)


def test_a_handful_of_samples_is_no_worse_than_none():
    model, x = calibrate_norms_(nn.Sequential(unit(3, 32), unit(32, 32), head(32)), images()), images(seed=1)
    assert error(prune(model, x, 0.75, data=labelled(images(4))), model, x) < error(prune(model, x, 0.75), model, x)


def test_the_proxy_refit_repairs_a_layer_with_more_inputs_than_it_has_samples():
    model = nn.Sequential(nn.Linear(6, 256), nn.Linear(256, 4))  # the 256 hidden channels have rank 6
    x = torch.randn(2000, 6)
    assert error(proxy_refit(pruner_for(model, x, proxy_count=16), [32]).network, model, x) < 0.02


def test_patches_that_are_gathered_again_give_the_same_refit(trained, data, monkeypatch):
    kept = prune(trained, data[0], 0.5, data=data)
    monkeypatch.setattr(refit, "KEPT_PATCH_BYTES", 0)
    torch.testing.assert_close(prune(trained, data[0], 0.5, data=data).state_dict(), kept.state_dict())


def perceptron():
    return nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 8))


def test_on_few_samples_fitting_through_the_activation_is_no_worse_than_the_linear_fit():
    model, x = perceptron(), torch.randn(1000, 16)
    pruner = pruner_for(model, torch.randn(32, 16))
    assert error(full_refit(pruner, [64, 64]).network, model, x) <= error(
        full_refit(pruner, [64, 64], rounds=0).network, model, x
    )


def test_the_gain_from_fitting_through_the_activation_does_not_depend_on_the_scale():
    errors = []
    for scale in (1, 1e6):
        torch.manual_seed(0)
        model, x = perceptron(), scale * torch.randn(3000, 16)
        for layer in model[::2]:
            layer.bias.data *= scale
        errors.append(error(full_refit(pruner_for(model, x), [32, 64]).network, model, x))
    assert errors[1] == pytest.approx(errors[0], rel=0.005)
