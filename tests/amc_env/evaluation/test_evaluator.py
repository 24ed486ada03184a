import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

from amc_env.evaluation.evaluator import Evaluator
from amc_env.problem.problem import build_evaluator
from amc_env.problem.setup import check_inputs
from amc_env.recovery.proxy_refit import ProxyRefit
from amc_env.settings import ProblemSettings
from tests.networks import blobs


@pytest.fixture(scope="module")
def setup(trained):
    return check_inputs(
        trained, blobs(900, seed=3), ProblemSettings(0.3, calibration_images=400, validation_images=500)
    )


@pytest.fixture(scope="module")
def pruner(setup):
    return build_evaluator(setup).pruner


@pytest.fixture
def evaluator(setup, pruner):
    return Evaluator(setup.model, pruner, setup.splits)


def divergences(scores):
    return np.array([score.divergence for score in scores])


def test_the_proxy_refit_ranks_plans_as_the_full_refit_does(setup, evaluator):
    """All plans cost the same, so their size tells nothing. The two refits are scored on different samples."""
    wanted = np.random.default_rng(0).uniform(0.2, 0.9, (24, 4)) * setup.analysis.sizes
    plans = [
        evaluator.pruner.plan(levels) for levels in sorted({tuple(setup.constraints.wall.project(w)) for w in wanted})
    ]
    proxy = divergences(evaluator.map(plans, "episode"))
    full = divergences(evaluation.score for evaluation in evaluator.refit(plans, "selection"))
    assert len(plans) >= 20 and spearmanr(proxy, full).statistic > 0.9
    assert full[proxy.argmin()] <= np.sort(full)[2]


def test_a_full_evaluation_scores_the_module_that_it_returns(setup, evaluator):
    (evaluation,) = evaluator.refit([evaluator.pruner.plan([6, 5, 8, 9])], "selection")
    (x,), y = setup.splits.selection.samples.args, setup.splits.selection.samples.target
    with torch.no_grad():
        ours, theirs = evaluation.recovered.as_module(setup.model)(x), setup.model(x)
    assert evaluation.score.accuracy == pytest.approx(float((ours.argmax(1) == y).float().mean()))
    assert evaluation.score.divergence == pytest.approx(float((ours - theirs).var(1).sum() / theirs.var(1).sum()), 1e-3)


def test_a_plan_is_refitted_once_for_each_split(evaluator, monkeypatch):
    calls, refit = [], ProxyRefit.__call__
    monkeypatch.setattr(ProxyRefit, "__call__", lambda *given: calls.append(1) or refit(*given))
    a, b = (evaluator.pruner.plan(levels) for levels in ([8, 8, 8, 8], [8, 8, 8, 10]))
    first = divergences(evaluator.map([a, b, a], "episode"))
    assert len(calls) == 2 and first[0] == first[2] != first[1]
    assert divergences(evaluator.map([evaluator.pruner.plan([8, 8, 8, 10])], "episode")) == first[1] and len(calls) == 2
    assert divergences(evaluator.map([a], "shortlist")) != first[0] and len(calls) == 3


def test_probes_do_not_call_the_users_metric(trained, data):
    calls = []
    setup = check_inputs(trained, data, ProblemSettings(), evaluate=lambda model: calls.append(model) or 0.25)
    evaluator = build_evaluator(setup)
    plans = [evaluator.pruner.plan([8, 8, 8, 8])]
    evaluator.map(plans, "probe")
    assert len(calls) == 1  # the original's
    assert evaluator.map(plans, "episode")[0].accuracy == 0.25 and calls[1][0][0].out_channels == 8


def test_the_samples_that_select_are_not_those_that_guide(setup):
    def rows(samples):
        return {row.numpy().tobytes() for row in samples.args[0]}

    splits = setup.splits
    episode, selection = rows(splits.episode.samples), rows(splits.selection.samples)
    assert not episode & selection and len(episode | selection) == 500 and rows(splits.shortlist.samples) <= selection
    assert not rows(setup.calibration) & (episode | selection)
