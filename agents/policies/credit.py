"""Which group's action earned an episode's merit. One number at the end says little about each of many steps."""

import numpy as np

from agents.policies.neighbourhood import Neighbourhood

# How far each kind of term is expected to move the merit. The ridge holds a term back the more, the less that is.
SENSITIVITY_SIZE = 4.0
SQUARE_SIZE = 0.7


class Credit:
    """A ridge regression of merit on a sum over the groups: the prior's harm, and a parabola in each offset."""

    def __init__(self, neighbourhood: Neighbourhood, offsets: np.ndarray, objectives: np.ndarray) -> None:
        self._neighbourhood, self._offsets = neighbourhood, offsets
        terms = self._terms(offsets)
        # The harm has one weight for all groups, so that a few episodes already tell a good plan from a bad one.
        x = np.concatenate([terms[:, :, 0].sum(1, keepdims=True), *terms[:, :, 1:].transpose(2, 0, 1)], 1)
        x, y = x - x.mean(0), objectives - objectives.mean()
        lines, squares = np.split(x[:, 1:], 2, 1)
        spreads = [x[:, 0].std() / SENSITIVITY_SIZE, lines.std(), squares.std() / SQUARE_SIZE]
        scales = np.repeat(np.maximum(spreads, 1e-12), [1, len(neighbourhood), len(neighbourhood)])
        x /= scales
        ridge = np.sqrt(len(neighbourhood))
        if len(x) < x.shape[1]:  # the same solution from the smaller system
            weights = x.T @ np.linalg.solve(x @ x.T + ridge * np.eye(len(x)), y)
        else:
            weights = np.linalg.solve(x.T @ x + ridge * np.eye(x.shape[1]), x.T @ y)
        self._unexplained = y - x @ weights
        weights /= scales
        self._weights = np.stack([np.full(len(neighbourhood), weights[0]), *np.split(weights[1:], 2)], 1)

    def expected(self, offsets: np.ndarray) -> np.ndarray:
        """Each row's merit, but for a constant."""
        return np.asarray(self._parts(offsets).sum(1))

    def rewards(self) -> np.ndarray:
        """For each episode and step, the merit less what the other steps explain, standardised.

        Width is charged at the going rate. Otherwise every group would learn to ask for more.
        """
        parts, spent = self._parts(self._offsets), self._offsets * self._neighbourhood.marginal_costs
        parts, spent = parts - parts.mean(0), spent - spent.mean(0)
        rate = (parts * spent).sum() / max(np.square(spent).sum(), 1e-30)
        rewards = parts - rate * spent + self._unexplained[:, None]
        return np.asarray(rewards / max(rewards.std(), 1e-12))

    def _terms(self, offsets: np.ndarray) -> np.ndarray:
        return np.stack([self._neighbourhood.sensitivity(offsets), offsets, np.square(offsets)], -1)

    def _parts(self, offsets: np.ndarray) -> np.ndarray:
        return np.asarray((self._terms(offsets) * self._weights).sum(-1))
