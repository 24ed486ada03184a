"""The interface that every built-in agent implements."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from amc_env.wrappers import Env, Transition

# Gives the action for an observation. It serves one episode, and may be pickled and sent to a worker.
Policy = Callable[[np.ndarray], np.ndarray]


class Agent(Protocol):
    """Acts in `env`.

    - With a prior, the first policy must follow it: candidate selection treats episode 0 as the prior.
    - Without workers, `policy` and `learn` alternate. With n workers, n calls of `policy` precede n calls of `learn`.
    - All randomness must come from the agent's own seeded generators, because a resumed run restores the agent's state
      by replaying the logged episodes.
    """

    env: Env

    def policy(self) -> Policy:
        """The policy for the next episode, exploration included."""

    def learn(self, transitions: Sequence[Transition]) -> dict[str, float]:
        """Learn from one episode, in the order of the policies, and return metrics for TensorBoard."""


class FixedActions:
    """A policy that takes these actions in turn, whatever it observes."""

    def __init__(self, actions: Sequence[float] | np.ndarray) -> None:
        self._actions = iter(np.array(actions, dtype=np.float32).reshape(-1, 1).clip(-1, 1))

    @classmethod
    def asking_for(cls, ratios: Sequence[float] | np.ndarray) -> "FixedActions":
        """For an environment whose actions are whole preserve ratios."""
        return cls(2 * np.array(ratios) - 1)

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        return next(self._actions)
