"""`PriorPath`: the prior, solved again for the budget that an episode's earlier decisions have left."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from amc_env.constraints.widths import nearest
from amc_env.prior.block_search import Prior
from amc_env.wall import Wall, vary

# The prices of cost that are tried, as multiples of the prior's sensitivity over its cost.
PRICES = np.geomspace(1e3, 1e-3, 512)


class PriorPath:
    """A chain of ever larger plans that passes through the prior, and keeps and drops the same blocks.

    It has a *row* for each price p of cost, from the highest down. There every decision takes the level that minimises
    sensitivity + p * cost, with the others at the prior's levels. The last row that fits is replaced by the prior; the
    rows before it never exceed the prior's levels, and those after it never fall below them.

    `kept_ratio` is the mean preserve ratio of the decisions that the prior does not drop.
    """

    def __init__(self, wall: Wall, prior: Prior) -> None:
        self._wall, self._prior, self._curves = wall, np.array(prior.levels), prior.sensitivities
        sizes, whole = np.array([len(curve) - 1 for curve in self._curves]), wall.costs(wall.max_levels).clip(1e-9)
        self.kept_ratio = float((self._prior / sizes)[self._prior > 0].mean()) if self._prior.any() else 0.5
        self._total = max(self.sensitivities(self._prior).sum(), 1e-12)
        prices = PRICES * self._total / (wall.costs(self._prior) / whole).sum()
        self._plans = np.zeros((len(prices), len(sizes)), dtype=np.int64)
        for index, (level, curve) in enumerate(zip(prior.levels, self._curves, strict=True)):
            options = wall.choices[index][wall.choices[index] > 0]
            if level:
                costs = (wall.costs(vary(self._prior, index, options)) / whole).sum(1)
                self._plans[:, index] = options[(curve[options] + prices[:, None] * costs).argmin(1)]
            elif wall.gates[index] != index:  # these matter if an agent keeps their block after all
                self._plans[:, index] = nearest(options, self.kept_ratio * sizes[index])
        self._prior_row = row = self._last_fitting_row([])
        anchor = np.where(self._prior > 0, self._prior, self._plans[row])
        self._plans = np.vstack([self._plans[:row].clip(max=anchor), anchor, self._plans[row + 1 :].clip(min=anchor)])

    def row(self, chosen: Sequence[int]) -> int:
        """The row that uses the budget which the levels `chosen` for the first decisions have left."""
        return self._prior_row if np.array_equal(chosen, self._prior[: len(chosen)]) else self._last_fitting_row(chosen)

    def complete(self, chosen: Sequence[int], row: int) -> np.ndarray:
        """The levels `chosen`, followed by those of `row`."""
        return self._wall.apply_gates(np.r_[np.array(chosen, dtype=np.int64), self._plans[row, len(chosen) :]])

    def safe_level(self, index: int, divergence: float) -> int:
        """The lowest level of decision `index` that is expected to at most double the prior's `divergence`.

        Deep cuts reinforce each other, so the measured `divergence` can be many times the sum of the sensitivities.
        """
        options, curve = self._wall.choices[index], self._curves[index]
        return int(options[np.argmax(curve[options] <= curve[self._prior[index]] + max(self._total, divergence))])

    def _last_fitting_row(self, chosen: Sequence[int]) -> int:
        first_over = bisect_left(range(len(PRICES)), True, key=lambda r: not self._wall.fits(self.complete(chosen, r)))
        return max(first_over - 1, 0)

    def sensitivities(self, levels: Sequence[int] | np.ndarray) -> np.ndarray:
        return np.array([curve[level] for curve, level in zip(self._curves, levels, strict=True)])
