"""The interface that every agent implements."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np


class Agent(Protocol):
    """Proposes action lists, and learns from their objectives.

    - The first proposal of an agent that searches must be the prior: candidate selection treats episode 0 as the prior.
    - Without workers, `propose(1)` and `learn` alternate. With n workers, `propose(n)` precedes the n calls of `learn`.
    - All randomness must come from the agent's own seeded generators, because a resumed run restores the agent's state
      by replaying the logged episodes.
    """

    def propose(self, count: int) -> list[list[float]]:
        """An action list for each of the next `count` episodes."""

    def learn(self, observations: np.ndarray, action_list: Sequence[float], objective: float) -> dict[str, float]:
        """Learn from one episode, in the order proposed, and return metrics for TensorBoard.

        `observations` has a row for each step. `action_list` has the preserve ratios that were applied, which differ
        from the proposed ones where the wall changed them to meet the budget.
        """
