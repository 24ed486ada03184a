"""Credit assignment: splits an episode's objective among its steps, since one final number says little about each."""

import numpy as np

from agents.policies.neighbourhood import Neighbourhood

# The standard deviations to which the sensitivity feature and the squared offsets are scaled; the offsets' is 1.
# The ridge penalty shrinks a feature's effect more if its scale is smaller.
SENSITIVITY_SIZE = 4.0
SQUARE_SIZE = 0.7


class Credit:
    """A ridge regression of the objective on the offsets, with the weights a, b_i and c_i:

        objective = sum over decisions i of (a * sensitivity_i + b_i * offset_i + c_i * offset_i^2)

    sensitivity_i is the divergence that offset_i is predicted to add to the prior's.
    """

    def __init__(self, neighbourhood: Neighbourhood, offsets: np.ndarray, objectives: np.ndarray) -> None:
        self._neighbourhood, self._offsets = neighbourhood, offsets
        terms = self._terms(offsets)
        # All decisions share the sensitivity's weight, so that a few episodes already tell a good plan from a bad one.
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
        """Each row's predicted objective, up to a constant."""
        return np.asarray(self._parts(offsets).sum(1))

    def rewards(self) -> np.ndarray:
        """For each episode and step, the objective minus what the other steps explain, standardised.

        Each reward also subtracts `rate` times the step's added cost, where `rate` is the fitted gain for a unit of
        cost. Otherwise every decision would learn to ask for a higher level.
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
