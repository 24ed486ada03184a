from collections import OrderedDict
from itertools import pairwise

import pytest
import torch
from torch import nn

from amc_env import InputError, analyze
from amc_env.analysis.choices import choices_for
from amc_env.constraints.widths import nearest
from amc_env.settings import WidthSettings


def choices(widths, **settings):
    sizes = pairwise([2, *widths.values(), 2])
    layers = OrderedDict((name, nn.Linear(*size)) for name, size in zip([*widths, "out"], sizes, strict=True))
    return choices_for(analyze(nn.Sequential(layers), torch.zeros(1, 2)), WidthSettings(**settings))


def test_widths_are_multiples_of_eight_only_if_that_leaves_enough_choices():
    wide, narrow, odd = choices({"a": 128, "b": 16, "c": 70})
    assert (wide.tolist(), narrow.tolist()) == (list(range(8, 129, 8)), list(range(1, 17)))
    assert odd.tolist() == [*range(4, 69, 4), 70]
    assert nearest(wide, 12) == 16


def test_bounds_exclusions_and_multiples():
    found = choices({"a": 64, "b": 64, "c": 20}, bounds=["*=0.5:1", "a=0.25:0.5"], exclude="b", round_to=16)
    assert [options.tolist() for options in found] == [[16, 32], [64], [16, 20]]
    assert choices({"a": 64}, bounds={"a": (0.32, 0.35)})[0].tolist() == [21, 22]


@pytest.mark.parametrize("bounds", [["a=0.9:0.1"], ["a"], ["a=0:2"], ["nothing=0:1"], ["a=0.301:0.302"], {"a": 0.5}])
def test_bad_bounds(bounds):
    with pytest.raises(InputError):
        choices({"a": 64}, bounds=bounds)


def test_a_group_norm_keeps_two_channels_in_each_group_if_one_would_fail():
    class PerSample(nn.GroupNorm):
        def forward(self, x):
            return torch.cat([nn.GroupNorm.forward(self, x[:1]), nn.GroupNorm.forward(self, x[1:])])

    model = nn.Sequential(nn.Conv2d(2, 16, 1), PerSample(4, 16), nn.Conv2d(16, 2, 1))
    assert choices_for(analyze(model, torch.randn(2, 2, 1, 1)), WidthSettings())[0].tolist() == [8, 12, 16]
