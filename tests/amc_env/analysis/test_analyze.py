import pytest
import torch
import torch.nn.functional as F
from torch import nn

from amc_env import InputError, analyze, prune
from amc_env.surgery.folded import FoldedNetwork
from models.loading.zoo import ARCHITECTURES
from tests.networks import Net, calibrate_norms_, conv, head, images, small_resnet, unit


def locks(analysis):
    return {group.name: group.lock for group in analysis.locked}


def test_a_residual_sum_ties_its_producers():
    groups = {group.name: group for group in analyze(small_resnet(), images(1)).groups}
    assert {name: group.width for name, group in groups.items()} == {
        "0.0": 16,
        "1.conv1": 16,
        "2.conv1": 24,
        "2.conv2": 24,
    }
    assert groups["0.0"].producers == ("0.0", "1.conv2")
    assert groups["2.conv2"].producers == ("2.conv2", "2.shortcut.0")


def test_resnet20_has_its_published_size_and_only_its_inner_groups_are_prunable():
    analysis = analyze(ARCHITECTURES["resnet20"].build(3, 10), images(1, side=32))
    assert (analysis.macs, analysis.params) == (40_551_040, 269_722)
    assert [g.name for g in analysis.groups] == [f"layer{s}.{b}.conv1" for s in (1, 2, 3) for b in range(3)]
    assert all("pad at resnet.py:" in group.lock for group in analysis.locked[:3])
    assert "output" in locks(analysis)["linear"]
    assert "layer2.1.conv1" in str(analysis) and "works across the channels" in str(analysis)


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda y: y.cumsum(1), "cumsum at networks.py:"),
        (lambda y: y * y.sum(1, keepdim=True), "works across the channels"),
        (lambda y: y + torch.arange(8.0).view(8, 1, 1), "whose width is fixed"),
        (lambda y: y * y.shape[1], "calculates with this width"),
        (lambda y: y.view(-1, 8, 8, 8), "flatten(1)"),
        (lambda y: F.avg_pool3d(y, 3, 1, 1), "works across the channels"),
    ],
)
def test_an_unsupported_operation_locks_its_group_and_the_rest_is_cut(middle, reason):
    model = Net(lambda s, x: s.head(s.b(middle(s.a(x)))), a=conv(3, 8), b=conv(8, 12), head=head(12))
    analysis = analyze(model, images(1))
    assert reason in locks(analysis)["a"]
    pruned = prune(model, images(1), 0.5)
    assert (pruned.a.out_channels, pruned.b.out_channels) == (8, 6)
    assert pruned(images(5)).shape == (5, 4)


def test_the_lock_for_a_hard_coded_width_names_its_line():
    class Literal(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.fc = conv(3, 8), conv(8, 8), nn.Linear(512, 4)

        def forward(self, x):
            return self.fc(self.b(self.a(x)).view(-1, 512))

    analysis = analyze(Literal(), images(1))
    assert [group.name for group in analysis.groups] == ["a"]
    assert "test_analyze.py:" in locks(analysis)["b"] and "view(-1, 512)" in locks(analysis)["b"]


def test_a_head_that_runs_only_in_training_still_runs():
    def forward(s, x):
        y = s.a(x)
        return (s.head(s.b(y)), s.auxiliary(y)) if s.training else s.head(s.b(y))

    pruned = prune(Net(forward, a=conv(3, 8), b=conv(8, 8), head=head(8), auxiliary=head(8)), images(1), 0.5)
    assert pruned.b.out_channels == 4
    assert [output.shape for output in pruned.train()(images(3))] == [(3, 4), (3, 4)]


def test_a_module_under_two_names_is_cut_in_both():
    first = unit(3, 8)
    pruned = prune(
        Net(lambda s, x: s.head(s.alias(x)), first=first, alias=nn.Sequential(first), head=head(8)), images(1), 0.5
    )
    assert pruned.first is pruned.alias[0] and pruned.first[0].out_channels == 4
    assert pruned(images(3)).shape == (3, 4)


def write_through_a_view(s, x):
    y = s.a(x)
    y[:, :, 0] = 0
    return s.head(s.b(y))


def write_then_read_the_old_name(s, x):
    y = s.a(x)
    flat = y.flatten(2)
    y.sigmoid_()
    return s.head(s.b(flat.view_as(y)))


def write_into_the_input(s, x):
    return s.head(s.b(s.a(x.mul_(2))))


@pytest.mark.parametrize("forward", [write_through_a_view, write_then_read_the_old_name, write_into_the_input])
def test_the_trace_reproduces_in_place_writes(forward):
    model, x = calibrate_norms_(Net(forward, a=unit(3, 8)[:2], b=unit(8, 8), head=head(8)), images()), images(4)
    analysis = analyze(model, x)
    assert torch.equal(x, images(4))
    torch.testing.assert_close(FoldedNetwork(analysis.program)(x), model(x.clone()), atol=1e-5, rtol=1e-4)
    assert "b.0" in [group.name for group in analysis.groups]


def test_a_branch_on_values_is_refused_with_its_line(capfd):
    def forward(s, x):
        return s.a(x) if x.sum() > 0 else -s.a(x)

    with pytest.raises(InputError, match=r"cannot trace.*test_analyze.py:\d+ `return s.a\(x\) if"):
        analyze(Net(forward, a=conv(3, 8)), images(1))
    assert capfd.readouterr().err == ""


def test_an_example_that_does_not_fit_is_refused():
    with pytest.raises(InputError, match="fails on its input"):
        analyze(small_resnet(), torch.zeros(1, 5, 8, 8))
