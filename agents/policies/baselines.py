"""Agents with no neural network: a fixed action list, random search, and evolution."""

from collections.abc import Sequence

import numpy as np
from cmaes import CMA, SepCMA

from agents.policies.neighbourhood import Neighbourhood

INITIAL_SIGMA = 0.25
# A full covariance matrix cannot be learnt for more decisions than this, so a diagonal one is used.
MAX_FULL_COVARIANCE = 64


class FixedAgent:
    def __init__(self, action_list: Sequence[float]) -> None:
        self._action_list = list(action_list)

    def propose(self, count: int) -> list[list[float]]:
        return [self._action_list] * count

    def learn(self, observations: np.ndarray, action_list: Sequence[float], objective: float) -> dict[str, float]:
        return {}


class RandomAgent:
    """Proposes the prior, then offsets uniform in [-r, r], where each proposal draws r from [0.2, 1]."""

    def __init__(self, neighbourhood: Neighbourhood, seed: int) -> None:
        self._neighbourhood, self._generator = neighbourhood, np.random.default_rng(seed)
        self._has_begun = False

    def propose(self, count: int) -> list[list[float]]:
        return [self._neighbourhood.ratios(self._draw()).tolist() for _ in range(count)]

    def _draw(self) -> np.ndarray:
        if not self._has_begun:
            self._has_begun = True
            return np.zeros(len(self._neighbourhood))
        draw = self._generator.uniform(-1, 1, (1, len(self._neighbourhood))) * self._generator.uniform(0.2, 1)
        return np.asarray(self._neighbourhood.project_to_budget(draw)[0])

    def learn(self, observations: np.ndarray, action_list: Sequence[float], objective: float) -> dict[str, float]:
        return {}


class EvolutionAgent:
    """Proposes the prior, then runs CMA-ES (Hansen and Ostermeier, 2001) on the offsets from it."""

    def __init__(self, neighbourhood: Neighbourhood, seed: int) -> None:
        self._neighbourhood = neighbourhood
        size = max(len(neighbourhood), 2)  # `cmaes` needs at least two dimensions
        strategy = CMA if size <= MAX_FULL_COVARIANCE else SepCMA
        self._strategy = strategy(np.zeros(size), INITIAL_SIGMA, np.tile([-1.0, 1.0], (size, 1)), seed=seed)
        self._has_begun = False
        self._asked: list[np.ndarray | None] = []
        self._generation: list[tuple[np.ndarray, float]] = []

    def propose(self, count: int) -> list[list[float]]:
        return [self._neighbourhood.ratios(self._ask()).tolist() for _ in range(count)]

    def _ask(self) -> np.ndarray:
        asked, self._has_begun = self._strategy.ask() if self._has_begun else None, True
        self._asked.append(asked)
        size = len(self._neighbourhood)
        return np.zeros(size) if asked is None else self._neighbourhood.project_to_budget(asked[None, :size])[0]

    def learn(self, observations: np.ndarray, action_list: Sequence[float], objective: float) -> dict[str, float]:
        if (asked := self._asked.pop(0)) is not None:
            self._generation.append((asked, -objective))
        if len(self._generation) == self._strategy.population_size:
            self._strategy.tell(self._generation)
            self._generation = []
        return {}
