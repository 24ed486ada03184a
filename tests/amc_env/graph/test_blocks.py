import copy
import itertools

import numpy as np
import pytest
import torch
from timm.models.convnext import ConvNeXtBlock
from torch import nn
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import Bottleneck

from agents import search
from amc_env import InputError, PruningEnv, analyze, load_pruned, prune
from amc_env.analysis.choices import choices_for
from amc_env.analysis.costs import ONE, Cost
from amc_env.data.batch import Batch
from amc_env.prior.allocation import greedy_levels, uniform_levels
from amc_env.prior.block_search import search_blocks
from amc_env.recovery.pruner import Pruner
from amc_env.settings import WidthSettings
from amc_env.wall import Limit, Wall
from tests.networks import Net, calibrate_norms_, conv, counted_macs, counted_params, deep_resnet, head, images, unit

X = images(4)


def block(join=lambda s, x, y: x + y, **more):
    return Net(lambda s, x: join(s, x, s.b(s.a(x).relu())), a=conv(16, 8), b=conv(8, 16), **more)


def around(*middle):
    return calibrate_norms_(nn.Sequential(unit(3, 16), *middle, head(16)), images())


def under_two_names():
    inner = block()
    return Net(lambda s, x: s.body(x), body=around(inner), again=inner)


FOUND = {
    "bottleneck": lambda: around(Bottleneck(16, 4), Bottleneck(16, 4)),
    "inverted residual": lambda: around(InvertedResidual(16, 16, 1, 2), InvertedResidual(16, 16, 1, 3)),
    "convnext": lambda: around(ConvNeXtBlock(16, ls_init_value=1.0), ConvNeXtBlock(16, ls_init_value=1.0)),
    "after the sum": lambda: around(
        block(lambda s, x, y: s.n(x + y), n=nn.BatchNorm2d(16)), block(lambda s, x, y: (x - y) * 0.7)
    ),
    "nested": lambda: around(nn.Sequential(block(), block())),
}
NOT_FOUND = {
    "no skip": lambda: around(block(lambda s, x, y: y)),
    "a gate": lambda: around(block(lambda s, x, y: x * y.sigmoid())),
    "a projection": lambda: around(block(lambda s, x, y: s.c(x) + y, c=conv(16, 16, 1))),
    "two names": under_two_names,
    "in place after it": lambda: around(block(), nn.ReLU(inplace=True)),
    "an argument": lambda: around(
        Net(lambda s, x: s.k(x, 2), k=Net(lambda s, x, n: x + n * s.b(s.a(x)), a=conv(16, 8), b=conv(8, 16)))
    ),
}


@pytest.mark.parametrize("name", FOUND)
def test_dropping_blocks_equals_replacing_them_with_identities_and_the_costs_are_exact(name):
    model = FOUND[name]()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    analysis = analyze(model, X)
    assert len(analysis.blocks) == 2
    for some in [analysis.blocks[:1], analysis.blocks[1:], analysis.blocks]:
        expected, keep = copy.deepcopy(model), {b.groups[0]: 0 for b in some}
        for dropped in some:
            expected.set_submodule(dropped.name, nn.Identity())
        pruned = prune(model, X, keep)
        assert repr(pruned) == repr(expected) and torch.equal(pruned(X), expected(X))
        ratios = [keep.get(group.name, 0.5) for group in analysis.groups]
        pruned = prune(model, X, ratios)
        widths = np.array(analysis.widths) // 2 * (np.array(ratios)[analysis.gates] > 0)
        assert analysis.costs["params"](widths) == counted_params(pruned)
        assert analysis.costs["macs"](widths) == analyze(pruned, X).macs


@pytest.mark.parametrize("name", NOT_FOUND)
def test_a_module_that_an_identity_cannot_replace_is_not_a_block(name):
    assert not analyze(NOT_FOUND[name](), X).blocks


def test_a_ratio_of_zero_is_refused_except_for_a_gate():
    model = FOUND["bottleneck"]()
    with pytest.raises(InputError, match=r"give 0 for 1\.conv1"):
        prune(model, X, {"1.conv2": 0})
    with pytest.raises(InputError, match="above 0"):
        prune(model, X, {"0.0": 0})


def test_the_refit_of_the_preceding_layer_compensates_for_a_dropped_block():
    # The block is linear and 1x1, so the convolution before it can absorb it without any error.
    second = Net(lambda s, x: x + s.b(s.a(x)), a=conv(6, 8, 1), b=conv(8, 6, 1))
    model, x = nn.Sequential(conv(3, 6), second, nn.ReLU(), conv(6, 4)).eval(), images(256)
    pruner = Pruner(analyze(model, x), Batch((x,)), "elimination")
    plan = pruner.plan([6, 0])
    for recovered in (pruner.refit(plan), pruner.proxy_refit(plan)):
        pruned = recovered.as_module(model)
        assert isinstance(pruned[1], nn.Identity)
        assert torch.dist(pruned(X), model(X)) < 0.03 * model(X).norm()
    assert torch.dist(prune(model, X, [1, 0])(X), model(X)) > 0.1 * model(X).norm()


@pytest.mark.parametrize(
    ("settings", "optional"),
    [
        ({}, ["1.conv1", "2.conv1"]),
        ({"keep_blocks": True}, []),
        ({"exclude": ["1.conv3"]}, ["2.conv1"]),
        ({"bounds": ["2.conv2=0.25:1"]}, ["1.conv1"]),
        ({"bounds": ["*=0:0.5"]}, ["1.conv1", "2.conv1"]),
    ],
)
def test_a_block_cannot_be_dropped_if_the_settings_protect_any_of_its_layers(settings, optional):
    analysis = analyze(FOUND["bottleneck"](), X)
    choices = choices_for(analysis, WidthSettings(**settings))
    assert [group.name for group, options in zip(analysis.groups, choices, strict=True) if 0 in options] == optional


def test_a_gate_at_zero_sets_its_blocks_other_groups_to_zero_and_the_budget_holds():
    model = FOUND["bottleneck"]()
    env = PruningEnv(model, images(64), ["0.6", "params=0.7"], reward="divergence")
    dropped = 0
    for actions in itertools.product([-1.0, 1.0], repeat=3):
        env.reset()
        for action in np.array(actions)[[0, 1, 2, 2, 1]]:
            info = env.step(np.array([action]))[-1]
        pruned = prune(model, X, info["action_list"])
        assert info["macs"] == counted_macs(pruned, X) <= 0.6 * counted_macs(model, X)
        assert counted_params(pruned) <= 0.7 * counted_params(model)
        assert [width == 0 for width in info["widths"][1::2]] == [width == 0 for width in info["widths"][2::2]]
        dropped += 0 in info["widths"]
    assert dropped


def test_the_prior_drops_a_block_whose_fixed_cost_outweighs_its_sensitivity():
    cost = Cost.from_terms({(0, ONE, 0): 1, (ONE, ONE, 0): 20, (1, ONE, 1): 1, (ONE, ONE, 1): 20})
    wall, sensitivity = Wall([np.arange(9)] * 2, [Limit(cost, 44, 56, "latency")]), (8 - np.arange(9.0)) ** 2
    assert greedy_levels(wall, [sensitivity, 3 * sensitivity]) == [0, 8]
    assert uniform_levels(wall, [8, 8]) == [2, 2]


def test_blocks_are_scored_in_whole_plans_because_their_sensitivities_are_not_additive():
    wall = Wall([np.arange(9)] * 4, [Limit(Cost.from_terms({(group, ONE): 1 for group in range(4)}), 12, 32)])
    sensitivity = (8 - np.arange(9.0)) ** 2

    def divergence(widths):  # dropping either of the first two blocks is cheap, but dropping both is not
        drops = [width == 0 for width in widths]
        return (
            1
            + sum(sensitivity[width] for width in widths if width)
            + 2 * sum(drops[:2])
            + 99 * (all(drops[:2]) + sum(drops[2:]))
        )

    best = min((plan for plan in itertools.product(range(9), repeat=4) if sum(plan) <= 12), key=divergence)
    assert greedy_levels(wall, [sensitivity] * 4) == [3, 3, 3, 3]
    assert (
        divergence(search_blocks(wall, [sensitivity] * 4, lambda rows: list(map(divergence, rows))).levels)
        == divergence(best)
        < divergence([3, 3, 3, 3])
    )


@pytest.mark.parametrize("agent", ["ddpg", "sac", "evolution", "random"])
def test_a_search_drops_a_dead_block_and_a_twice_pruned_result_reloads_into_the_original(agent, tmp_path):
    model, x = deep_resnet(2), images(128)
    for tensor in model[2].bn2.parameters():
        nn.init.zeros_(tensor)
    options = {"reward": "divergence", "episodes": 6, "agent": agent, "quiet": True}
    first = search(model, x, 0.3, **options)
    assert "2" in first.dropped and first.after["macs"] == counted_macs(first.model, X) <= 0.3 * first.before["macs"]
    if agent == "ddpg":
        second = search(first.model, x, 0.6, out=tmp_path, **options)
        for start in (deep_resnet(2), first.model):
            loaded = load_pruned(start, tmp_path)
            assert repr(loaded) == repr(second.model) and torch.equal(loaded(X), second.model(X))
        with pytest.raises(InputError, match=r"another network \(3\.conv1\.weight"):
            load_pruned(deep_resnet(3), tmp_path)
