from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from scipy.stats import norm
from stable_baselines3.common.buffers import ReplayBuffer

from agents import settings
from agents.loop.episode import Episode, best_first
from agents.loop.train import rollout
from agents.policies import actor_critic
from agents.policies.actor_critic import ActorCriticAgent
from agents.policies.baselines import RandomAgent
from agents.policies.evolution import EvolutionAgent
from agents.policies.exploration import truncated_normal
from agents.policies.registry import BUILDERS
from agents.policies.replay import EpisodeReplayBuffer
from amc_env.analysis.costs import ONE, Cost
from amc_env.wall import Limit, Wall
from amc_env.wrappers import depth_inputs

PLANTED = np.array([67, 35, 58, 40])


class Mirror(gymnasium.Env):
    """Two steps. The first action lands 0.5 to either side, and the second is paid for mirroring where it landed."""

    observation_space, action_space = Box(-2, 2, (2,), np.float32), Box(-1, 1, (1,), np.float32)

    def __init__(self, is_blind=False):
        self._is_blind, self._generator = is_blind, np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        self._first = None
        return np.zeros(2, np.float32), {}

    def step(self, action):
        if self._first is None:
            self._first = action.item() + self._generator.choice([-0.5, 0.5])
            return np.array([1, self._first * (not self._is_blind)], np.float32), 0.0, False, False, {}
        return np.ones(2, np.float32), -((action.item() + self._first) ** 2), True, False, {}


class Planted(gymnasium.Env):
    """Groups of 100 channels that cost 1 each, with half the cost allowed. The objective peaks at `PLANTED`."""

    wall = Wall([np.arange(1, 101)] * 4, [Limit(Cost.from_terms({(group, ONE): 1 for group in range(4)}), 200, 400)])

    def reset(self, *, seed=None, options=None):
        self._levels = []
        return np.zeros(1), {}

    def step(self, action):
        self._levels.append(self.wall.step(self._levels, 50 * (action.item() + 1)))
        info = {"widths": self._levels, "objective": len(self._levels) == 4 and planted(self._levels)}
        return np.zeros(1), 0.0, len(self._levels) == 4, False, info


class Cliff(gymnasium.Env):
    """Twelve steps that are each best at their entry of `BEST`, and a first action below -0.1 ruins the episode."""

    BEST = np.array([0.3, *np.tile([-0.3, 0.3], 6)[:11]])
    observation_space, action_space = Box(0, 4, (12,), np.float32), Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        self._actions = []
        return 4 * np.eye(12, dtype=np.float32)[0], {}

    def step(self, action):
        self._actions.append(action.item())
        done = len(self._actions) == 12
        loss = np.square(self._actions - self.BEST).sum() + 50 * (self._actions[0] < -0.1) if done else 0
        return 4 * np.eye(13, 12, dtype=np.float32)[len(self._actions)], -loss, done, False, {}


def planted(levels):
    return -float(np.square(levels - PLANTED).sum())


def trained_on(agent, episodes):
    history = []
    for _ in range(episodes):
        history.append(rollout(agent.env, agent.policy()))
        agent.learn(history[-1])
    return history


def greedy_return(agent):
    episodes = [rollout(agent.env, lambda x: agent.algorithm.predict(x, deterministic=True)[0]) for _ in range(20)]
    return np.mean([episode[-1].reward for episode in episodes])


@pytest.mark.parametrize(("name", "has_prior"), [("ddpg", True), ("sac", True), ("ddpg", False)])
def test_an_agent_learns_a_later_action_that_depends_on_an_earlier_one(name, has_prior, monkeypatch):
    """No policy that ignores its observation can expect more than -0.25."""
    monkeypatch.setattr(
        actor_critic, "COLD", replace(actor_critic.COLD, hidden=(64, 64), warm_up=30, learning_rate=1e-3)
    )
    agent = ActorCriticAgent(name, Mirror(), 2, has_prior, seed=0)
    trained_on(agent, 60)
    assert greedy_return(agent) > -0.1
    started = ActorCriticAgent(name, Mirror(), 2, has_prior, seed=1)
    started.start_from(agent.weights())
    assert greedy_return(started) > -0.1
    started.env = Mirror(is_blind=True)
    assert greedy_return(started) < -0.2


@pytest.mark.parametrize("name", ["ddpg", "sac"])
def test_one_ruinous_step_does_not_mislead_the_others(name):
    """The prior's actions return -1.08, and the best ones 0."""
    agent = ActorCriticAgent(name, Cliff(), 12, True, seed=0)
    trained_on(agent, 64)
    assert greedy_return(agent) > -0.4


def test_a_target_is_the_return_without_the_other_steps_advantages_also_once_the_buffer_is_full():
    space, actions = Box(-9, 9, (1,), np.float32), np.array([[9, 9], [1, 2], [3, 5], [0, 4]], np.float32)
    buffer = EpisodeReplayBuffer(7, space, space, "cpu", steps=2, advantage=lambda _, action: action)
    for episode, rewards in zip(actions, [(7, 7), (1, -2), (0, 0), (-1, 2)], strict=True):
        for step, (action, reward) in enumerate(zip(episode, rewards, strict=True)):
            buffer.add(action, action, action, np.array(reward), np.array(step == 1), [{}])
    batch, unit = buffer.sample(200), norm.ppf(0.75)
    found = dict(zip(batch.actions.flatten().tolist(), batch.rewards.flatten().tolist(), strict=True))
    assert (
        found == pytest.approx({1: -unit - 2, 2: -unit - 1, 3: -5, 5: -3, 0: unit - 4, 4: unit}) and batch.dones.all()
    )


@pytest.mark.parametrize("name", ["ddpg", "sac"])
def test_the_buffer_holds_the_transitions_as_they_happened(name):
    agent = ActorCriticAgent(name, Mirror(), 2, True, seed=0)
    steps, buffer = [step for episode in trained_on(agent, 10) for step in episode], agent.algorithm.replay_buffer
    assert isinstance(buffer, ReplayBuffer) and buffer.pos == 20 and agent.algorithm._n_updates > 0
    stored = buffer.observations, buffer.actions, buffer.rewards, buffer.next_observations, buffer.dones
    for column, values in zip(stored, zip(*steps, strict=True), strict=False):
        np.testing.assert_allclose(column[:20, 0], values, rtol=1e-6)


def test_evolution_finds_a_planted_optimum_by_exchanges_that_keep_the_budget():
    history = trained_on(EvolutionAgent(Planted(), Planted.wall, [100] * 4, [50] * 4, 1, [], seed=0), 120)
    plans = np.array([episode[-1].info["widths"] for episode in history])
    assert plans[0].tolist() == [50] * 4 and set(plans.sum(1)) == {200} and len(np.unique(plans, axis=0)) > 110
    assert np.abs(max(plans, key=planted) - PLANTED).max() <= 4


def test_a_challenger_that_loses_its_lead_on_more_samples_does_not_replace_the_incumbent():
    raced = []

    def on_other_samples(rows):
        raced.append(rows)
        return [-planted(np.array(row)) for row in rows]

    agent = EvolutionAgent(Planted(), Planted.wall, [100] * 4, [50] * 4, 1, [(2, on_other_samples)] * 2, seed=0)
    leaders = [e[-1].info["widths"] for e in trained_on(agent, 30) if e[-1].info["objective"] > planted(np.full(4, 50))]
    assert leaders and raced == [[leader, [50] * 4] for leader in leaders]


def test_random_search_starts_at_the_prior_and_covers_the_actions():
    agent = RandomAgent(Mirror(), 2, has_prior=True, seed=0)
    actions = np.array([[step.action.item() for step in episode] for episode in trained_on(agent, 200)])
    assert not actions[0].any() and actions.min() < -0.8 and actions.max() > 0.8


def test_noise_is_truncated_not_clipped():
    draws = truncated_normal(np.ones(4000), 0.5, np.random.default_rng(0))
    assert draws.max() < 1 and draws.mean() == pytest.approx(1 - 0.5 * np.sqrt(2 / np.pi), abs=0.02)


@pytest.mark.parametrize("groups", [1, 2, 9, 32, 270])
def test_depth_inputs_have_a_fixed_length_and_tell_decisions_apart(groups):
    inputs = depth_inputs(groups)
    assert inputs.shape == (groups, 32) and inputs.min() >= 0 and inputs.max() <= 1
    assert len(np.unique(inputs.round(6), axis=0)) >= 0.95 * groups


def test_episodes_rank_by_objective_and_ties_go_to_the_smaller_divergence():
    rows = [(1, 0.5, 0.9), (2, 0.9, 0.5), (3, 0.9, 0.4), (3, 0.9, 0.4), (4, 0.6, 0.1)]
    episodes = [
        Episode(n, [], [width], -objective, objective, None, divergence, 0, 0, 0)
        for n, (width, objective, divergence) in enumerate(rows)
    ]
    assert [episode.episode for episode in best_first(episodes)] == [2, 1, 4, 0]


def test_the_registry_builds_every_agent_that_the_help_lists():
    assert sorted(BUILDERS) == sorted(settings.AGENTS)
