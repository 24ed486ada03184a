"""What every agent is, and the ones that do not learn."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

# Warm agents stay this close to the prior's preserve ratios. A cold agent learns to keep everything
# early, and lets the wall gut the last layers.
REACH = 0.25


class Agent(Protocol):
    def act(self, step: int, observation: np.ndarray) -> float:
        """The preserve ratio to ask for."""

    def learn(self, reward: float) -> dict[str, float]:
        """End the episode. Returns figures for TensorBoard."""


class FixedAgent:
    def __init__(self, action_list: Sequence[float]) -> None:
        self._action_list = action_list

    def act(self, step: int, observation: np.ndarray) -> float:
        return self._action_list[step]

    def learn(self, reward: float) -> dict[str, float]:
        return {}


class RandomAgent:
    """The prior first, then uniform draws around it."""

    def __init__(self, prior: Sequence[float], seed: int) -> None:
        self._prior, self._generator = prior, np.random.default_rng(seed)
        self._reach = 0.0

    def act(self, step: int, observation: np.ndarray) -> float:
        return self._prior[step] + self._reach * self._generator.uniform(-1, 1)

    def learn(self, reward: float) -> dict[str, float]:
        self._reach = REACH
        return {}
