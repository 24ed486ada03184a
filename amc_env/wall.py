"""The action wall: at each step of an episode, the choices from which the budget can still be met.

It generalises the action bound of AMC (He et al., 2018, Algorithm 1) to several exact costs and discrete choices.
A plan is given here as a vector of *levels*, one for each decision: see `analysis/decisions.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# A limit's *slack* is how far below it a plan may end. It is the largest change in cost between neighbouring choices,
# clipped between this share of the limit and this share of the original's cost. It grows if no plan ends that close.
SLACK = 0.02
# After visiting this many partial plans for one choice, the look-ahead assumes that the budget can be filled.
MAX_LOOKAHEAD = 400


@dataclass(frozen=True)
class Limit:
    """The constraint cost(levels) <= maximum. `cost` takes one vector of levels, or a matrix with one in each row.

    `original` is the cost of the unpruned network. `name` is "macs", "params" or "latency".
    """

    cost: Callable[[np.ndarray], Any]
    maximum: float
    original: float
    name: str = "macs"

    @property
    def is_estimate(self) -> bool:
        """Whether the cost is predicted and not exact."""
        return self.name == "latency"


class Wall:
    """Restricts each decision in turn, so that every episode ends within the budget, and normally close to it.

    A choice is feasible if both of these hold:

    1. Upper side: with all later decisions at their lowest level, every limit holds. This is a guarantee. It also holds
       for an estimated cost that is not monotonic, because it only needs that one completion to fit.
    2. Lower side: some completion ends in at least one limit's *window*, the costs from limit - slack to limit, so that
       the budget is not wasted. A decision whose every step costs less than the slack cannot jump over the window. So
       the look-ahead enumerates only the other, *coarse* decisions.

    `choices[i]` lists decision i's levels in ascending order. `gates[i]` is the first decision of the block that holds
    decision i, or i itself. Level 0 for a gate drops its block, and forces the block's other decisions to 0.
    """

    def __init__(self, choices: Sequence[np.ndarray], limits: Sequence[Limit], gates: np.ndarray | None = None) -> None:
        self._set_limits(choices, limits, np.arange(len(choices)) if gates is None else gates)
        if not self.fits(self.min_levels):
            raise ValueError("no plan meets the limits")

        self._jumps = np.array([self._largest_jump(index) for index in range(len(choices))]).reshape(-1, len(limits))
        largest = self._jumps.max(0, initial=0)
        widest = SLACK * np.array([limit.original for limit in limits])
        # An estimate is too inexact to be worth a look-ahead, so its window covers the largest step.
        widest = np.where([limit.is_estimate for limit in limits], np.maximum(widest, largest), widest)
        # If all steps are small, the window narrows to the largest of them, and less of the budget is wasted.
        self._set_slack(np.clip(largest, SLACK * self._maxima, widest))
        while not self._can_fill(self.min_levels, self.max_levels):
            self._set_slack(np.maximum(1.5 * self._slack, 1e-9))

    def _set_limits(self, choices: Sequence[np.ndarray], limits: Sequence[Limit], gates: np.ndarray) -> None:
        self.choices, self.limits, self.gates = list(choices), list(limits), gates
        self.has_estimate = any(limit.is_estimate for limit in limits)
        self._costs = [limit.cost for limit in limits]
        self._maxima = np.array([limit.maximum for limit in limits])
        self.min_levels = np.array([options[0] for options in choices], dtype=np.int64)
        self.max_levels = np.array([options[-1] for options in choices], dtype=np.int64)

    def with_limits_of(self, other: "Wall") -> "Wall":
        """`other`, with any further restrictions that a subclass adds."""
        return other

    def costs(self, levels: np.ndarray) -> np.ndarray:
        """The cost under each limit, along a new last axis."""
        return np.stack([cost(levels) for cost in self._costs], axis=-1)

    def apply_gates(self, levels: np.ndarray) -> np.ndarray:
        """`levels` with every decision inside a dropped block set to 0."""
        return np.asarray(levels * (levels[..., self.gates] > 0))

    def exceeded(self, levels: np.ndarray) -> np.ndarray:
        return self.costs(levels) > self._maxima

    def fits(self, levels: np.ndarray) -> np.ndarray:
        return np.asarray(~self.exceeded(levels).any(-1))

    def feasible(self, chosen: Sequence[int]) -> np.ndarray:
        """The feasible levels of the next decision, given the levels `chosen` for the earlier ones."""
        fitting, fills = self._next_choices(chosen)
        return fitting[[row for row in range(len(fitting)) if fills(row)] or [-1]]

    def step(self, chosen: Sequence[int], wanted: float) -> int:
        """The feasible level nearest to `wanted`. A tie goes to the higher.

        This is faster than `feasible`, because the look-ahead stops at the first level that passes.
        """
        fitting, fills = self._next_choices(chosen)
        return int(fitting[next(filter(fills, np.lexsort((-fitting, np.abs(fitting - wanted)))), -1)])

    def project(self, wanted: Sequence[float]) -> list[int]:
        """The levels that an episode ends with if it asks for `wanted`."""
        chosen: list[int] = []
        for level in wanted:
            chosen.append(self.step(chosen, level))
        return chosen

    def _next_choices(self, chosen: Sequence[int]) -> tuple[np.ndarray, Callable[[int], bool]]:
        """The next decision's levels that pass the upper side, and a lazy test of the lower side by their index."""
        index, options = len(chosen), self.choices[len(chosen)]
        if self.gates[index] < index and not chosen[self.gates[index]]:
            return np.zeros(1, dtype=np.int64), lambda row: True
        low, high = self.min_levels.copy(), self.max_levels.copy()
        low[:index] = high[:index] = chosen
        must_enumerate = max(self._coarse, default=-1) > index
        if not self.has_estimate and not must_enumerate:
            # Shortcut: if the highest level passes the upper side and the lowest the lower side, all levels pass.
            low[index], high[index] = options[-1], options[0]
            if self.fits(low) and self._is_full(high):
                return options, lambda row: True
        options = options[self.fits(vary(low, index, options))]
        lows, highs = vary(low, index, options), vary(high, index, options)
        is_full = self._is_full(highs)

        def fills(row: int) -> bool:
            return is_full[row] and (not must_enumerate or self._can_fill(lows[row], highs[row]))

        return options, fills

    def _set_slack(self, slack: np.ndarray) -> None:
        self._slack = slack
        coarseness = (self._jumps / np.maximum(slack, 1e-9)).max(1)
        self._coarse = [int(index) for index in np.argsort(-coarseness, kind="stable") if coarseness[index] > 1]

    def _largest_jump(self, index: int) -> np.ndarray:
        """For each limit, the largest change in cost between two neighbouring choices of one decision."""
        costs = self.costs(vary(self.max_levels, index, self.choices[index]))
        return np.asarray(np.diff(costs, axis=0).max(0, initial=0))

    def _is_full(self, levels: np.ndarray) -> np.ndarray:
        """Whether some cost is at least its limit minus the slack."""
        return np.asarray((self.costs(levels) >= self._maxima - self._slack).any(-1))

    def _can_fill(self, lowest: np.ndarray, highest: np.ndarray) -> bool:
        """Whether a plan between `lowest`, which must fit, and `highest` ends in the window. A depth-first search."""
        visited = 0

        def search(low: np.ndarray, high: np.ndarray) -> bool:
            nonlocal visited
            if not self._is_full(high):
                return False
            index = next((index for index in self._coarse if low[index] < high[index]), None)
            visited += 1
            if index is None or visited > MAX_LOOKAHEAD:
                return True
            lows, highs = vary(low, index, self.choices[index]), vary(high, index, self.choices[index])
            rows = np.flatnonzero(self.fits(lows) & self._is_full(highs))
            # Try the middle levels first: they leave the most room on both sides.
            rows = rows[np.argsort(np.abs(np.arange(len(rows)) - len(rows) // 2), kind="stable")]
            return any(search(lows[row], highs[row]) for row in rows)

        return search(lowest, highest)


def vary(levels: np.ndarray, index: int, options: np.ndarray) -> np.ndarray:
    """A copy of `levels` for each option of decision `index`."""
    rows = np.tile(levels, (len(options), 1))
    rows[:, index] = options
    return rows
