import random

import pytest
import torch
import torchvision
from torch import nn
from torch.utils._pytree import tree_leaves

from amc_env import analyze, load_pruned, prune, shrink
from amc_env.analysis.action_list import levels_for
from amc_env.data.batch import Batch
from amc_env.deploy.weights import save_pruned
from amc_env.recovery.pruner import Pruner
from amc_env.recovery.stepwise import Stages, StepwiseRefit
from tests.awkward import CASES
from tests.networks import (
    Net,
    calibrate_norms_,
    conv,
    counted_macs,
    counted_params,
    head,
    images,
    unit,
    with_zeroed_filters,
)


def built(name):
    case = CASES[name]()
    calibrate_norms_(case.model, *case.inputs(16))
    return case


def outputs(model, inputs):
    with torch.no_grad():
        return torch.cat([leaf.flatten(1) for leaf in tree_leaves(model(*inputs))], 1)


def width(model, name):
    layer = model.get_submodule(name)
    return next(vars(layer)[key] for key in ("out_features", "out_channels", "hidden_size") if key in vars(layer))


@pytest.mark.filterwarnings("error:input's size")
@pytest.mark.parametrize("name", CASES)
def test_awkward_networks_are_cut_counted_and_reloaded(name, tmp_path):
    case = built(name)
    model, inputs = case.model, case.inputs(5, seed=1)
    pruned = prune(model, case.inputs(1), 0.5)
    assert outputs(pruned, inputs).shape == outputs(model, inputs).shape
    assert {layer: width(pruned, layer) for layer in case.cut} == {
        layer: width(model, layer) // 2 for layer in case.cut
    }
    assert [p.requires_grad for p in pruned.parameters()] == [p.requires_grad for p in model.parameters()]
    save_pruned(tmp_path / "pruned.safetensors", pruned, model, {})
    assert torch.equal(outputs(load_pruned(CASES[name]().model.eval(), tmp_path), inputs), outputs(pruned, inputs))

    analysis = analyze(model, inputs)
    widths = levels_for(analysis, 0.5)
    assert analysis.costs["params"](widths) == counted_params(pruned)
    assert analysis.macs - analysis.costs["macs"](widths) == counted_macs(model, *inputs) - counted_macs(
        pruned, *inputs
    )

    samples = case.inputs(256, seed=2)
    pruner, expected = Pruner(analysis, Batch(samples), "elimination"), outputs(model, case.inputs(64, seed=3))
    plan = pruner.plan(widths)
    for recovered in (pruner.proxy_refit(plan), refitted := pruner.refit(plan)):
        fast, module = outputs(recovered.network.outputs, inputs), outputs(recovered.as_module(model), inputs)
        torch.testing.assert_close(module, fast, atol=1e-4, rtol=1e-3)
    stages, whole = Stages.of(pruner.program, analysis, pruner.calibration), analysis.sizes
    stepwise = StepwiseRefit(pruner.program, pruner.calibration, stages, pruner.proxy_refit)
    for count in range(1, len(widths) + 1):
        stepwise.advance(pruner.plan(widths[:count] + whole[count:]), count - 1)
    at_once = outputs(pruner.proxy_refit(plan).network.outputs, inputs)
    assert torch.equal(outputs(stepwise.finish(plan).network.outputs, inputs), at_once)
    errors = [(outputs(m, case.inputs(64, seed=3)) - expected).norm() for m in (refitted.network.outputs, pruned)]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("name", CASES)
def test_shrinking_awkward_networks_changes_no_output(name):
    case = built(name)
    model, inputs = with_zeroed_filters(case.model, share=1 / 3, seed=0), case.inputs(5, seed=1)
    smaller = shrink(model, case.inputs(1))
    torch.testing.assert_close(outputs(smaller, inputs), outputs(model, inputs), atol=1e-5, rtol=1e-4)
    if set(case.cut) - set(case.mixed):
        assert counted_params(smaller) < counted_params(model)
    assert [width(smaller, layer) for layer in case.mixed] == [width(model, layer) for layer in case.mixed]


def random_block(rng, width):
    """A block from a random family of operators, and its output width."""
    other = rng.choice([8, 12, 16])
    blocks = [
        lambda: (unit(width, other), other),
        lambda: (nn.Sequential(conv(width, other, groups=rng.choice([2, 4])), nn.Sigmoid()), other),
        lambda: (nn.ConvTranspose2d(width, other, 3, 1, 1, groups=rng.choice([1, 2, 4])), other),
        lambda: (nn.Sequential(conv(width, 2 * width, groups=width), nn.PReLU(2 * width)), 2 * width),
        lambda: (Net(lambda s, x: torch.cat([x, s.a(x)], 1), a=unit(width, other)), width + other),
        lambda: (Net(lambda s, x: x + s.b(s.a(x)), a=unit(width, other), b=conv(other, width, 1)), width),
        lambda: (Net(lambda s, x: x * s.a(x.mean((2, 3), keepdim=True)).sigmoid(), a=conv(width, width, 1)), width),
        lambda: (
            Net(lambda s, x: torch.cat([s.a(x.chunk(2, 1)[1]), x.chunk(2, 1)[0]], 1), a=conv(width // 2, width // 2)),
            width,
        ),
        lambda: (Net(lambda s, x: s.a(x.movedim(1, -1)).tanh().permute(0, 3, 1, 2), a=nn.Linear(width, other)), other),
        lambda: (nn.Sequential(conv(width, 4 * other, 1), nn.PixelShuffle(2), nn.AvgPool2d(2)), other),
        lambda: (Net(lambda s, x: s.a(s.a(x).relu()), a=conv(width, width)), width),
        lambda: (
            Net(
                lambda s, x: x * s.scale + s.shift,
                scale=nn.Parameter(torch.randn(width, 1, 1)),
                shift=nn.Parameter(torch.randn(1, width, 1, 1)),
            ),
            width,
        ),
        lambda: (
            nn.Sequential(
                rng.choice([nn.GroupNorm(2, width), nn.BatchNorm2d(width)]), nn.ZeroPad2d(1), nn.MaxPool2d(3, 1)
            ),
            width,
        ),
    ]
    return rng.choice(blocks)()


@pytest.mark.parametrize("seed", range(28))
def test_random_compositions(seed):
    rng, width = random.Random(seed), 8
    torch.manual_seed(seed)
    blocks = [unit(3, width)]
    for _ in range(rng.randint(2, 5)):
        block, width = random_block(rng, width)
        blocks.append(block)
    model, x = calibrate_norms_(nn.Sequential(*blocks, unit(width, 8), head(8)), images()), images(5, seed=1)

    analysis = analyze(model, x)
    assert not [group for group in analysis.locked if "dry run" in group.lock]
    keep = [rng.uniform(0.2, 1) for _ in analysis.groups]
    pruned = prune(model, x, keep)
    assert analysis.costs["macs"](levels_for(analysis, keep)) == counted_macs(pruned, x)
    assert analysis.costs["params"](levels_for(analysis, keep)) == counted_params(pruned)

    masked = with_zeroed_filters(model, share=rng.uniform(0.3, 0.7), seed=seed, biases=rng.random() < 0.5)
    torch.testing.assert_close(shrink(masked, x)(x), masked(x), atol=1e-5, rtol=1e-4)


def timm_model(name):
    return lambda: pytest.importorskip("timm").create_model(name, num_classes=10)


@pytest.mark.parametrize(
    "build",
    [
        lambda: torchvision.models.squeezenet1_1(num_classes=10),
        lambda: torchvision.models.mobilenet_v3_small(num_classes=10),
        lambda: torchvision.models.VisionTransformer(64, 16, 2, 2, 32, 256, num_classes=10),
        timm_model("convnext_atto"),
    ],
)
def test_zoo_models(build):
    x = images(3, side=64)
    model = build()
    for parameter in model.parameters():  # layer scales start near zero, which would hide their whole block
        if parameter.abs().max() < 1e-4:
            nn.init.uniform_(parameter, -0.1, 0.1)
    model = calibrate_norms_(model, x)
    pruned = prune(model, x[:1], 0.5)
    assert pruned(x).shape == (3, 10) and counted_params(pruned) < 0.8 * counted_params(model)
    masked = with_zeroed_filters(model, share=1 / 3, seed=0)
    smaller = shrink(masked, x[:1])
    torch.testing.assert_close(smaller(x), masked(x), atol=1e-5, rtol=1e-4)
    assert counted_params(smaller) < 0.9 * counted_params(model)


def test_attention_and_recurrence_are_counted():
    attention, recurrent = CASES["transformer_layer"](), CASES["recurrent_head"]()
    projections, products = 6 * (5 * 16 + 4 * 16 * 16 + 2 * 16 * 48 + 16 * 4), 2 * 6 * 6 * 16
    assert analyze(attention.model, attention.inputs(1)).macs == projections + products
    assert analyze(recurrent.model, recurrent.inputs(1)).macs == 10 * 72 + 8 * 288 + 8 * 4 * 6 * (8 + 6) + 24
