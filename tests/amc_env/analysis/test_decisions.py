import numpy as np
import pytest

from amc_env import analyze
from amc_env.analysis.analyze import Analysis
from amc_env.analysis.choices import choices_for
from amc_env.data.batch import Batch
from amc_env.recovery.pruner import Pruner
from amc_env.settings import WidthSettings
from amc_env.sparsity.pattern import Pattern
from tests.networks import counted_macs, deep_resnet, images

X = images(64)


def nonzero_params(model):
    return sum(int(p.count_nonzero()) if p.ndim > 1 else p.numel() for p in model.parameters())


def assert_costs_are_exact(model, analysis, levels):
    pruner = Pruner(analysis, Batch((X,)), "elimination")
    pruned = pruner.refit(pruner.plan(levels)).as_module(model)
    assert analysis.costs["macs"](levels) == counted_macs(pruned, X)
    assert analysis.costs["params"](levels) == nonzero_params(pruned) < nonzero_params(model)


@pytest.mark.parametrize(("granularity", "kind"), [("channel", "width"), ("1x1", "sparsity"), ("2:4", "sparsity")])
def test_the_costs_of_each_kind_of_decision_match_the_pruned_network(granularity, kind):
    model = deep_resnet(2)
    analysis = analyze(model, X).with_granularity(Pattern.parse(granularity))
    assert {decision.kind for decision in analysis.decisions} == {kind}
    assert bool(analysis.groups) == (kind == "width")
    generator = np.random.default_rng(0)
    levels = [int(generator.choice(options[options > 0])) for options in choices_for(analysis, WidthSettings())]
    assert_costs_are_exact(model, analysis, levels)


def test_kinds_can_be_mixed_where_they_touch_different_layers():
    model = deep_resnet(2)
    widths = analyze(model, X)
    sparse = widths.with_granularity(Pattern.parse("1x1"))
    decisions = [d for d in widths.decisions if d.name == "1.conv1"] + [
        d for d in sparse.decisions if d.name == "2.conv1"
    ]
    assert_costs_are_exact(model, Analysis(decisions, (), widths.counts, widths.program, widths.dry_run), [5, 30])
