"""The refit of layers with computed, shared, grouped or very many weights."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from agents import search
from amc_env import analyze, prune
from amc_env.data.batch import Batch
from amc_env.recovery import wide
from amc_env.recovery.least_squares import BOOSTS, cross_validated_boost, damping_for
from amc_env.recovery.pruner import Pruner
from amc_env.recovery.recovered import Recovered
from amc_env.surgery.folded import FoldedNetwork
from tests.networks import Net, calibrate_norms_, conv, images, unit


class Computed(nn.Conv2d):
    def __init__(self, inputs, outputs, compute):
        super().__init__(inputs, outputs, 3, padding=1)
        self.gain, self.compute = nn.Parameter(torch.rand(outputs) + 0.5), compute

    def forward(self, x):
        return F.conv2d(x, *self.compute(self), padding=1)

    def as_plain(self):
        plain = conv(self.in_channels, self.out_channels)
        plain.weight.data, plain.bias.data = (tensor.detach().clone() for tensor in self.compute(self))
        return plain


COMPUTATIONS = {
    "scaled": lambda m: (m.weight * 1.4, m.bias),
    "equalised": lambda m: (0.5 * m.weight / 0.3, m.bias * 0.1 + 0.2),
    "gain": lambda m: (m.gain.view(-1, 1, 1, 1) * m.weight, m.bias),
}


@torch.no_grad()
def error(model, original, x):
    return float((model(x) - original(x)).square().mean() / original(x).var())


def errors(model, ratios, x, new):
    """Of the network as cut, after the proxy refit and after the full refit, each as the user's module."""
    analysis = analyze(model, x[:2])
    pruner = Pruner(analysis, Batch((x,)), "elimination")
    plan = pruner.plan([round(group.width * ratio) for group, ratio in zip(analysis.groups, ratios, strict=True)])
    results = Recovered.cut_only(analysis.program, plan), pruner.proxy_refit(plan), pruner.refit(plan)
    for result in results:
        torch.testing.assert_close(result.as_module(model)(new), result.network(new), atol=1e-4, rtol=1e-3)
    return [error(result.as_module(model), model, new) for result in results]


@pytest.mark.parametrize("compute", COMPUTATIONS.values(), ids=COMPUTATIONS)
def test_a_computed_weight_is_refitted_as_well_as_a_plain_one(compute):
    layers = [Computed(3, 16, compute), nn.ReLU(), Computed(16, 16, compute), nn.BatchNorm2d(16), nn.ReLU()]
    model = calibrate_norms_(nn.Sequential(*layers, Computed(16, 3, compute)), images())
    plain = nn.Sequential(*(layer.as_plain() if isinstance(layer, Computed) else layer for layer in model))
    ours, expected = (errors(each.eval(), [0.5, 0.5], images(), images(seed=1)) for each in (model, plain))
    assert ours == pytest.approx(expected, rel=0.02) and ours[2] < 0.8 * ours[0]


@pytest.mark.parametrize("compute", [lambda m: (m.weight.tanh(), m.bias), lambda m: (m.weight * m.mask, m.bias)])
def test_a_cut_layer_that_cannot_be_refitted_is_named(compute, tmp_path):
    model = nn.Sequential(unit(3, 16), Computed(16, 4, compute)).eval()
    model[1].register_buffer("mask", (torch.rand(4, 16, 3, 3) < 0.5).float())
    result = search(model, images(), reward="divergence", agent="uniform", out=tmp_path, quiet=True)
    assert result.after["not_refitted"] == ["1"] and "not refitted" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: torch.cat(
            [m.last(m.shared(m.first(each)).relu()).flatten(1) for each in (x, x[..., ::2, ::2])], 1
        ),
        lambda m, x: m.last(m.shared(m.shared(m.first(x)).relu()).relu()),
    ],
    ids=["pyramid", "recurrent"],
)
def test_a_shared_weight_is_refitted_for_all_its_uses(forward, monkeypatch):
    model = calibrate_norms_(Net(forward, first=unit(3, 24), shared=conv(24, 24), last=conv(24, 3)), images())
    ratios = [0.5] * len(analyze(model, images(2)).groups)
    cut, proxy, full = errors(model, ratios, images(256), images(seed=1))
    monkeypatch.setattr("amc_env.recovery.refit.fit_shared_", lambda *given: None)
    assert full < 0.9 * errors(model, ratios, images(256), images(seed=1))[2] and full < proxy < 0.8 * cut


def test_a_shared_last_layer_makes_up_for_removed_copies_of_its_inputs():
    model = Net(lambda m, x: m.last(m.first(x)) * m.last(m.first(-x)), first=nn.Linear(6, 12), last=nn.Linear(12, 3))
    cut, proxy, full = errors(model.eval(), [0.5], torch.randn(512, 6), torch.randn(64, 6))
    assert full < 0.02 * cut and proxy < 0.5 * cut  # six of the twelve channels span all the others


def test_an_episode_refits_a_grouped_layer():
    model = nn.Sequential(conv(3, 32, 1), conv(32, 8, groups=2)).eval()
    cut, proxy, full = errors(model, [0.25], images(), images(seed=1))
    assert max(proxy, full) < 0.05 * cut  # each group's four channels span the three inputs


@pytest.mark.parametrize("is_convolution", [False, True])
def test_a_layer_with_too_many_inputs_for_its_gram_matrix_is_refitted(is_convolution, monkeypatch):
    monkeypatch.setattr(wide, "BLOCK_ROWS", 500)
    if is_convolution:
        model, x = nn.Sequential(conv(3, 1100, 1), nn.ReLU(), conv(1100, 4)), images(48, side=4)
    else:
        model, x = nn.Sequential(nn.Linear(8, 9600), nn.ReLU(), nn.Linear(9600, 4)), torch.randn(400, 8)
    pruned = prune(model.eval(), x[:2], 0.5, data=x[16:])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("amc_env.recovery.refit.can_refit", lambda *given: False)
        rescaled = prune(model, x[:2], 0.5, data=x[16:])
    assert pruned[2].weight[0].numel() > 4608 and error(pruned, model, x[:16]) < 0.3 * error(rescaled, model, x[:16])


def test_the_dual_solution_is_the_ridge_regression():
    x, y, start = torch.randn(1, 30, 80), torch.randn(1, 30, 3), torch.randn(1, 80, 3)
    gram = x.mT @ x / 30
    expected = start + torch.linalg.solve(gram + damping_for(gram, 30) * torch.eye(80), x.mT @ (y - x @ start) / 30)
    matrix, _ = wide.solve_wide(zip(x.split(7, 1), y.split(7, 1), strict=True), start, has_offset=False)
    torch.testing.assert_close(matrix, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("fan_in", [60, 150])
@pytest.mark.parametrize("noise", [0, 3, 10])
def test_cross_validation_finds_a_damping_that_does_well_on_new_rows(fan_in, noise):
    x, truth = torch.randn(1, 1100, fan_in), torch.randn(fan_in, 20) / fan_in**0.5
    seen, new = x[:, :100] - x[:, :100].mean(1), x[:, 100:]
    y, gram = seen @ truth + noise * torch.randn(1, 100, 20), seen.mT @ seen / 100

    def new_error(boost):
        matrix = torch.linalg.solve(gram + boost * damping_for(gram, 100) * torch.eye(fan_in), seen.mT @ y / 100)
        return float((new @ (matrix - truth)).square().mean())

    assert new_error(cross_validated_boost(seen, y - y.mean(1))) < 1.15 * min(map(new_error, BOOSTS))


def test_the_proxy_refits_a_wide_layer_with_few_rows_without_a_gram_matrix():
    model, x = nn.Sequential(nn.Linear(4, 1024), nn.ReLU(), nn.Linear(1024, 3)), torch.randn(100, 4)
    pruner = Pruner(analyze(model, x), Batch((x,)), "elimination")
    plan, new = pruner.plan([256]), torch.randn(200, 4)
    refitted, cut = pruner.proxy_refit(plan).network, FoldedNetwork(pruner.program, plan)
    assert "2" not in pruner.proxy_refit._calibration.inputs
    assert (refitted(new) - model(new)).norm() < (cut(new) - model(new)).norm() / 2
