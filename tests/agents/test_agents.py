import gymnasium
import numpy as np
import pytest

from agents.baselines import RandomAgent
from agents.episodes import Episode, by_merit, candidates, play
from agents.off_policy import DDPGAgent, SACAgent, truncated_normal

PRIOR = [0.5, 0.5]
PLANTED = np.array([0.67, 0.35])


class PlantedEnv(gymnasium.Env):
    """Pays like an accuracy, most for the planted action list."""

    def reset(self):
        self.ratios = []
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.ratios.append((float(action[0]) + 1) / 2)
        ended = len(self.ratios) == len(PLANTED)
        reward = 0.9 - 0.2 * np.square(self.ratios - PLANTED).sum() if ended else 0.0
        info = dict.fromkeys(("widths", "accuracy", "divergence", "macs", "params", "pruning_ratio", "wall_hit"), 0)
        return np.zeros(2, np.float32), reward, ended, False, info | {"action_list": self.ratios}


def action_lists(agent, episodes):
    played = []
    for number in range(episodes):
        played.append(play(PlantedEnv(), agent, number))
        agent.learn(played[-1].reward)
    return np.array([episode.action_list for episode in played])


@pytest.mark.parametrize("agent", [DDPGAgent, SACAgent])
def test_the_policy_settles_on_a_planted_optimum(agent):
    lists = action_lists(agent(PRIOR, 2, 160, seed=0), 160)
    assert lists[0].tolist() == PRIOR
    assert np.abs(lists - PRIOR).max() <= 0.25 + 1e-6
    # The mean of the late episodes, which luck cannot move as it can the best one.
    assert np.abs(lists[-40:].mean(0) - PLANTED).max() < 0.06


def test_random_starts_at_the_prior_and_stays_near_it():
    lists = action_lists(RandomAgent(PRIOR, seed=0), 200)
    assert lists[0].tolist() == PRIOR
    assert 0.24 < np.abs(lists - PRIOR).max() <= 0.25 + 1e-6


def test_noise_is_truncated_not_clipped():
    generator = np.random.default_rng(0)
    draws = np.array([truncated_normal(1.0, 0.5, generator) for _ in range(4000)])
    assert draws.max() < 1 and draws.mean() == pytest.approx(1 - 0.5 * np.sqrt(2 / np.pi), abs=0.02)


def test_ties_go_to_the_smaller_divergence_and_the_prior_is_a_finalist():
    rows = [(1, 0.5, 0.9), (2, 0.9, 0.5), (3, 0.9, 0.4), (3, 0.9, 0.4), (4, 0.6, 0.1)]
    episodes = [Episode(n, [], [width], reward, reward, far, 0, 0, 0, 0) for n, (width, reward, far) in enumerate(rows)]
    assert [episode.episode for episode in by_merit(episodes)] == [2, 1, 4, 0]
    assert [episode.episode for episode in candidates(episodes)[:3]] == [2, 0, 4]
