import numpy as np
import pytest

from agents import settings
from agents.loop.rollout import Episode, by_reward
from agents.policies.actor_critic import DDPGAgent, SACAgent, depth_inputs, truncated_normal
from agents.policies.baselines import EvolutionAgent, RandomAgent
from agents.policies.credit import Credit
from agents.policies.neighbourhood import Neighbourhood
from agents.policies.registry import ACTOR_CRITICS, BUILDERS
from amc_env.analysis.costs import ONE, Cost
from amc_env.embedding import FEATURES
from amc_env.wall import Limit, Wall

PLANTED = np.array([0.67, 0.35, 0.58, 0.40])
AGENTS = {
    "ddpg": lambda neighbourhood, episodes: DDPGAgent(neighbourhood, episodes, seed=0),
    "sac": lambda neighbourhood, episodes: SACAgent(neighbourhood, episodes, seed=0),
    "evolution": lambda neighbourhood, episodes: EvolutionAgent(neighbourhood, seed=0),
}


def half_budget(groups):
    """Groups of 100 channels that cost 1 each, with half the cost allowed, and an uninformative prior."""
    cost = Cost.from_terms({(group, ONE): 1 for group in range(groups)})
    wall = Wall([np.arange(1, 101)] * groups, [Limit(cost, 50 * groups, 100 * groups)])
    return Neighbourhood(wall, [100] * groups, [50] * groups, [np.zeros(101)] * groups)


def action_lists(agent, episodes, planted=PLANTED):
    """Train `agent` and return its proposals. The objective is like an accuracy, and peaks at `planted`."""
    history = []
    for _ in range(episodes):
        history.append(np.array(agent.propose(1)[0]))
        agent.learn(
            np.zeros((len(planted), len(FEATURES))), history[-1], 0.9 - 0.2 * np.square(history[-1] - planted).sum()
        )
    return np.array(history)


@pytest.mark.parametrize("name", AGENTS)
def test_the_agent_converges_to_a_planted_optimum_within_the_budget(name):
    lists = action_lists(AGENTS[name](half_budget(4), 120), 120)
    assert lists[0].tolist() == [0.5] * 4
    assert np.abs(lists - 0.5).max() <= 0.25 + 1e-6 and lists.sum(1).max() <= 2 + 1e-6
    # The best episode could be close by luck, so the mean of the late episodes is tested.
    assert np.abs(lists[-30:].mean(0) - PLANTED).max() < 0.04


@pytest.mark.parametrize("name", ["ddpg", "sac"])
def test_the_policy_itself_learns_and_transfers_to_a_deeper_network(name):
    trained, deeper = AGENTS[name](half_budget(4), 100), AGENTS[name](half_budget(12), 100)
    action_lists(trained, 100)
    deeper.start_from(trained.weights())
    first = action_lists(deeper, 2, PLANTED.repeat(3))[1]  # the policy's output, not screened by `Credit`
    assert np.abs(first - PLANTED.repeat(3)).mean() < 0.5 * np.abs(0.5 - PLANTED).mean()


def test_random_starts_at_the_prior_and_stays_near_it():
    lists = action_lists(RandomAgent(half_budget(4), seed=0), 200)
    assert lists[0].tolist() == [0.5] * 4
    assert 0.24 < np.abs(lists - 0.5).max() <= 0.25 + 1e-6


def test_evolution_handles_one_decision_and_very_many():
    for groups in (1, 70):
        assert action_lists(EvolutionAgent(half_budget(groups), seed=0), 20, np.full(groups, 0.4)).shape == (20, groups)


def test_projection_spends_the_budget_and_keeps_the_differences_between_offsets():
    neighbourhood = half_budget(3)
    ratios = neighbourhood.ratios(neighbourhood.project_to_budget(np.array([[0.8, 0.4, 0.0], [-0.2, -0.6, -1.0]])))
    np.testing.assert_allclose(ratios, [[0.6, 0.5, 0.4]] * 2)


def test_credit_goes_to_the_group_that_earned_it():
    neighbourhood = half_budget(12)
    offsets = neighbourhood.project_to_budget(np.random.default_rng(0).uniform(-0.5, 0.5, (150, 12)))
    objectives = offsets[:, 3] - offsets[:, 7]
    credit = Credit(neighbourhood, offsets, objectives)
    slopes = [np.polyfit(offsets[:, group], credit.rewards()[:, group], 1)[0] for group in range(12)]
    assert slopes[3] > 0 > slopes[7] and np.abs(np.delete(slopes, [3, 7])).max() < 0.1 * slopes[3]
    assert np.corrcoef(credit.expected(offsets), objectives)[0, 1] > 0.99


def test_noise_is_truncated_not_clipped():
    draws = truncated_normal(np.ones(4000), 0.5, np.random.default_rng(0))
    assert draws.max() < 1 and draws.mean() == pytest.approx(1 - 0.5 * np.sqrt(2 / np.pi), abs=0.02)


@pytest.mark.parametrize("groups", [1, 2, 9, 32, 270])
def test_depth_inputs_have_a_fixed_length_and_tell_decisions_apart(groups):
    inputs = depth_inputs(groups)
    assert inputs.shape == (groups, 32) and inputs.min() >= 0 and inputs.max() <= 1
    assert len(np.unique(inputs.round(6), axis=0)) >= 0.95 * groups


def test_ties_in_reward_go_to_the_smaller_divergence():
    rows = [(1, 0.5, 0.9), (2, 0.9, 0.5), (3, 0.9, 0.4), (3, 0.9, 0.4), (4, 0.6, 0.1)]
    episodes = [
        Episode(n, [], [width], reward, reward, divergence, 0, 0, 0, 0)
        for n, (width, reward, divergence) in enumerate(rows)
    ]
    assert [episode.episode for episode in by_reward(episodes)] == [2, 1, 4, 0]


def test_the_registry_builds_every_agent_that_the_help_lists():
    assert sorted(BUILDERS) == sorted(settings.AGENTS) and tuple(ACTOR_CRITICS) == settings.TRAINED_AGENTS
