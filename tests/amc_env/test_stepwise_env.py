import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as check_for_sb3
from torch import nn

from agents.loop.train import rollout
from agents.policies.agent import FixedActions
from amc_env import InputError, PruningEnv, ResidualAction, prune
from amc_env.analysis.costs import ONE, Cost
from amc_env.prior.block_search import Prior
from amc_env.prior.path import PriorPath
from amc_env.problem.problem import prepare_problem
from amc_env.problem.setup import check_inputs
from amc_env.settings import ProblemSettings
from amc_env.stepwise_env import StepwisePruningEnv
from amc_env.wall import Limit, Wall
from tests.networks import counted_macs, counted_params, deep_resnet, images

SMALL = {"calibration_samples": 64, "validation_samples": 96}


def play(env, actions):
    return rollout(env, FixedActions(actions))


@pytest.fixture(scope="module")
def env(trained, data):
    return gymnasium.make("amc_env/Pruning-v1", model=trained, data=data, budget=["macs=0.3", "params=0.4"], **SMALL)


@pytest.fixture(scope="module")
def deep():
    torch.manual_seed(0)
    settings = ProblemSettings.from_keywords(budget=0.25, **SMALL)
    return prepare_problem(check_inputs(deep_resnet(4).eval(), images(160), settings))


def test_the_gymnasium_and_sb3_checkers_pass_without_a_warning(env):
    with warnings.catch_warnings(action="error"):
        check_env(env.unwrapped)
        check_for_sb3(ResidualAction(env.unwrapped))


def test_the_rewards_are_dense_and_sum_to_the_objective_minus_the_priors(env):
    prior = play(ResidualAction(env), [0] * 4)[-1].info["objective"]
    for actions in np.random.default_rng(0).uniform(-1, 1, (5, 4)):
        steps = play(env, actions)
        last = steps[-1].info
        assert sum(step.reward for step in steps) == pytest.approx(last["objective"] - prior, abs=1e-9)
        assert last["objective"] == pytest.approx(last["accuracy"] - 2500 / 48 * last["divergence"])
        assert sum(abs(step.reward) > 1e-9 for step in steps) >= 3
        assert all(step.next_observation in env.observation_space and step.info["error"] >= 0 for step in steps)


def test_an_episode_ends_as_in_the_first_version(env, trained, data):
    first = PruningEnv(trained, data, ["macs=0.3", "params=0.4"], **SMALL)
    old, new = (play(each, [0.4, -0.5, 0.1, 0]) for each in (first, env))
    assert old[-1].info.items() <= new[-1].info.items() and new[-1].info["reward"] == old[-1].reward
    assert not {"error", "objective", "reward"} & old[-1].info.keys()
    np.testing.assert_array_equal([step.observation for step in old], [step.observation[:12] for step in new])


def test_the_observation_has_what_is_left_of_each_budget(env, trained, data):
    steps, x = play(env, [0, 0, -1, -1]), data[0][:2]
    smallest = prune(trained, x, [step.info["action"] for step in steps[:2]] + [1e-3] * 2)
    limits = 0.3 * counted_macs(trained, x), 0.4 * counted_params(trained)
    expected = 1 - counted_macs(smallest, x) / limits[0], 1 - counted_params(smallest) / limits[1], 1
    assert steps[2].observation[13:16] == pytest.approx(expected, abs=0.01)


def test_the_error_is_that_of_the_features_so_far():
    model, x = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)), torch.randn(64, 6)
    options = {"validation": x, "criterion": "l1", "recovery": "none", "calibration_samples": 64}
    steps = play(StepwisePruningEnv(model, x, 0.72, **options), [0, 1, 1])
    pruned = prune(model, x, steps[-1].info["action_list"])
    assert steps[-1].info["widths"] == [4, 8, 8]
    with torch.no_grad():
        ours, theirs = pruned[:2](x), model[:2](x)
    expected = (ours - theirs).square().sum() / (theirs - theirs.mean(0)).square().sum()
    assert [step.info["error"] for step in steps[:2]] == pytest.approx([0, float(expected)], rel=1e-4, abs=1e-9)


def test_the_stepwise_refit_equals_that_of_the_whole_plan_when_blocks_are_dropped(deep):
    env, dropped = StepwisePruningEnv._from_problem(deep), set()
    for actions in np.random.default_rng(0).choice([-1, -0.3, 0.4], (12, len(deep.prior.levels))):
        info = play(env, actions)[-1].info
        assert info["divergence"] == deep.evaluate([info["widths"]], "episode")[0]["divergence"]
        dropped.add(info["widths"].count(0))
    assert max(dropped) >= 2


def test_zero_follows_the_prior_and_later_steps_make_up_for_earlier_ones(deep):
    env, steps = ResidualAction(StepwisePruningEnv._from_problem(deep)), len(deep.prior.levels)
    assert play(env, [0] * steps)[-1].info["widths"] == deep.prior.levels
    gate = next(i for i, level in enumerate(deep.prior.levels) if level and not deep.constraints.wall.min_levels[i])
    widths = play(env, -np.eye(steps)[gate])[-1].info["widths"]
    gained = np.subtract(widths, deep.prior.levels)[gate + 1 :]
    assert widths[gate] == 0 and np.count_nonzero(gained > 0) >= 2


def test_the_downward_range_follows_the_measured_divergence_where_that_exceeds_the_sensitivities():
    wall = Wall([np.arange(1, 11)] * 2, [Limit(Cost.from_terms({(0, ONE): 1, (1, ONE): 1}), 18, 20)])
    path = PriorPath(wall, Prior([10, 8], [np.arange(10.0, -1, -1)] * 2))
    assert [path.safe_level(0, divergence) for divergence in (0, 2, 6)] == [8, 8, 4]


def test_residual_actions_need_the_second_version(trained, data):
    with pytest.raises(InputError, match="Pruning-v1"):
        ResidualAction(PruningEnv(trained, data, prior="none", **SMALL))
