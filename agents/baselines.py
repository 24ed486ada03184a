"""What every agent is, and the ones that are no neural network."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from cmaes import CMA, SepCMA

from agents.neighbourhood import Neighbourhood

EVOLUTION_SPREAD = 0.25
# A full covariance matrix cannot be learnt for more groups than this.
MOST_CORRELATED = 64


class Agent(Protocol):
    def propose(self) -> Sequence[float]:
        """The preserve ratios to ask for in the next episode."""

    def learn(self, observations: np.ndarray, action_list: Sequence[float], merit: float) -> dict[str, float]:
        """Take in that episode: what each step saw, and what the wall let through. Returns figures for TensorBoard."""


class FixedAgent:
    def __init__(self, action_list: Sequence[float]) -> None:
        self._action_list = action_list

    def propose(self) -> Sequence[float]:
        return self._action_list

    def learn(self, observations: np.ndarray, action_list: Sequence[float], merit: float) -> dict[str, float]:
        return {}


class RandomAgent:
    """The prior first, then uniform draws around it, each within a distance that is drawn too."""

    def __init__(self, neighbourhood: Neighbourhood, seed: int) -> None:
        self._neighbourhood, self._generator = neighbourhood, np.random.default_rng(seed)
        self._next = np.zeros(len(neighbourhood))

    def propose(self) -> Sequence[float]:
        return self._neighbourhood.ratios(self._next).tolist()

    def learn(self, observations: np.ndarray, action_list: Sequence[float], merit: float) -> dict[str, float]:
        draw = self._generator.uniform(-1, 1, (1, len(self._next))) * self._generator.uniform(0.2, 1)
        self._next = self._neighbourhood.settle(draw)[0]
        return {}


class EvolutionAgent:
    """The prior first, then CMA-ES (Hansen and Ostermeier, 2001) from there."""

    def __init__(self, neighbourhood: Neighbourhood, seed: int) -> None:
        self._neighbourhood = neighbourhood
        size = max(len(neighbourhood), 2)  # the library's least
        strategy = CMA if size <= MOST_CORRELATED else SepCMA
        self._strategy = strategy(np.zeros(size), EVOLUTION_SPREAD, np.tile([-1.0, 1.0], (size, 1)), seed=seed)
        self._asked: np.ndarray | None = None
        self._generation: list[tuple[np.ndarray, float]] = []

    def propose(self) -> Sequence[float]:
        offsets = np.zeros(len(self._neighbourhood))
        if self._asked is not None:
            offsets = self._neighbourhood.settle(self._asked[None, : len(offsets)])[0]
        return self._neighbourhood.ratios(offsets).tolist()

    def learn(self, observations: np.ndarray, action_list: Sequence[float], merit: float) -> dict[str, float]:
        if self._asked is not None:
            self._generation.append((self._asked, -merit))
        if len(self._generation) == self._strategy.population_size:
            self._strategy.tell(self._generation)
            self._generation = []
        self._asked = self._strategy.ask()
        return {}
