import copy
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

from amc_env import InputError, analyze, prune
from amc_env.surgery.folded import FoldedNetwork
from amc_env.surgery.module import narrow_state, with_state
from amc_env.surgery.plan import Plan
from tests.networks import conv, counted_macs, counted_params, images, masked, random_network, random_plan, small_resnet


@pytest.mark.parametrize("seed", range(12))
def test_surgery_equals_masking_and_costs_what_pytorch_counts(seed):
    model, x = random_network(seed), images(5, seed=seed)
    analysis = analyze(model, x)
    assert not [group for group in analysis.locked if "dry run" in group.lock]
    for plan_seed in range(4):
        kept = random_plan(analysis.groups, plan_seed)
        pruned = with_state(model, narrow_state(model.state_dict(), analysis.program.select(Plan(kept))), {})
        expected = masked(model, analysis.groups, kept)(x)
        torch.testing.assert_close(pruned(x), expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(FoldedNetwork(analysis.program, Plan(kept))(x), expected, atol=1e-4, rtol=1e-4)
        widths = [len(channels) for channels in kept.values()]
        assert analysis.costs["macs"](widths) == counted_macs(pruned, x)
        assert analysis.costs["params"](widths) == counted_params(pruned)


def test_combining_plans_keeps_every_field():
    @dataclass(frozen=True)
    class Extended(Plan):
        ranks: dict[str, int] = field(default_factory=dict)
        skipped: tuple[str, ...] = ()
        bits: int = 32

    parts = [Extended({"a": (0,)}, ranks={"a": 2}, skipped=("x",)), Extended(ranks={"b": 3}, skipped=("y",), bits=8)]
    assert Extended.combine(parts) == Extended({"a": (0,)}, ranks={"a": 2, "b": 3}, skipped=("x", "y"), bits=8)
    assert Plan.combine([]) == Plan()


def test_the_pruned_module_is_the_one_a_user_would_have_written():
    def build(a, b):
        layers = [
            conv(3, a),
            nn.BatchNorm2d(a),
            conv(a, a, groups=a),
            conv(a, b, 1),
            nn.Flatten(),
            nn.Linear(64 * b, 4),
        ]
        return nn.Sequential(*layers)

    pruned = prune(build(8, 12), images(1), [0.5, 0.25])
    assert repr(pruned) == repr(build(4, 3))
    build(4, 3).load_state_dict(pruned.state_dict())


def test_the_given_model_is_untouched_and_the_copy_keeps_its_mode_type_and_frozen_weights():
    model = small_resnet().double().train()
    model[0].requires_grad_(False)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    for data in (None, (images(), torch.zeros(64))):
        pruned = prune(model, images(1).double(), 0.5, data=data)
        assert pruned.training and model.training
        assert [p.requires_grad for p in pruned.parameters()] == [p.requires_grad for p in model.parameters()]
        pruned(images(4).double()).sum().backward()
        assert not {t.data_ptr() for t in pruned.state_dict().values()} & {
            t.data_ptr() for t in model.state_dict().values()
        }
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize(("criterion", "kept"), [("l1", [1, 3]), ("bn", [0, 2])])
def test_magnitude_criteria(criterion, kept):
    model = nn.Sequential(conv(3, 4), nn.BatchNorm2d(4), conv(4, 2))
    model[0].weight.data = torch.tensor([1.0, -4, 2, 3]).view(4, 1, 1, 1).repeat(1, 3, 3, 3)
    model[1].weight.data = torch.tensor([-5.0, 1, 4, 2])
    assert torch.equal(prune(model, images(1), 0.5, criterion=criterion)[0].bias, model[0].bias[kept])


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (0, "above 0"),
        (50, "at most 1"),
        (float("nan"), "at most 1"),
        ([0.5], "1 ratios but the network has 4 groups"),
        ({"1.conv": 0.5}, "did you mean '1.conv1'"),
        ({"3.2": 0.5}, "is locked"),
    ],
)
def test_bad_ratios(keep, message):
    with pytest.raises(InputError, match=message):
        prune(small_resnet(), images(1), keep)
