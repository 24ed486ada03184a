"""The interface that every agent implements."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np


class Agent(Protocol):
    """An agent must draw only from generators that its seed starts: a resumed run rebuilds it by replaying the log."""

    def propose(self, count: int) -> list[list[float]]:
        """An action list for each of the next `count` episodes."""

    def learn(self, observations: np.ndarray, action_list: Sequence[float], objective: float) -> dict[str, float]:
        """Learn from one episode, in the order proposed, and return metrics for TensorBoard.

        `observations` has a row for each step, and `action_list` is what the wall let through.
        """
