"""Agents that learn nothing: a fixed action list, and random search."""

from collections.abc import Sequence

import numpy as np

from agents.policies.agent import FixedActions, Policy
from amc_env.wrappers import Env, Transition

# Around a prior, each episode draws the range of its actions from this interval.
RANGES = 0.1, 1.0


class FixedAgent:
    def __init__(self, env: Env, action_list: Sequence[float]) -> None:
        self.env, self._action_list = env, action_list

    def policy(self) -> Policy:
        return FixedActions.asking_for(self._action_list)

    def learn(self, transitions: Sequence[Transition]) -> dict[str, float]:
        return {}


class RandomAgent:
    """Uniform actions in the environment that DDPG and SAC get. With a prior, its first episode follows that."""

    def __init__(self, env: Env, steps: int, has_prior: bool, seed: int) -> None:
        self.env, self._steps, self._has_prior = env, steps, has_prior
        self._generator, self._has_begun = np.random.default_rng(seed), False

    def policy(self) -> Policy:
        limit = self._generator.uniform(*RANGES) * self._has_begun if self._has_prior else 1
        self._has_begun = True
        return FixedActions(self._generator.uniform(-limit, limit, self._steps))

    def learn(self, transitions: Sequence[Transition]) -> dict[str, float]:
        return {}
