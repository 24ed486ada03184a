"""The action wall: the widths from which the budget can still be met, and not wasted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# How far below its limit a plan may end, as a share of the original's cost.
SLACK = 0.02
# Past this many trials for one width, the look-ahead assumes that the budget can be filled.
MAX_TRIALS = 400


@dataclass(frozen=True)
class Limit:
    """`cost` takes one list of widths, or a matrix of them. One that `is_measured` is only an estimate."""

    cost: Callable[[np.ndarray], Any]
    most: float
    original: float
    is_measured: bool = False


class Wall:
    """Costs rise with every width, so the least and the most that the undecided groups allow bracket a plan.

    The upper side is a promise: with the rest at their least, every limit holds. The lower side asks that
    some choice of the rest ends within the slack of one limit. A *fine* group, whose every step costs less
    than the slack, cannot jump over that window, so only the few coarse groups need to be enumerated.

    A measured cost may fall as a width rises. The promise holds all the same, as it rests on one plan that fits.

    A group whose entry of `gates` has the width 0 lies in a dropped block, and has that width too.
    """

    def __init__(self, choices: Sequence[np.ndarray], limits: Sequence[Limit], gates: np.ndarray | None = None) -> None:
        self.choices, self.limits = list(choices), list(limits)
        self.is_measured = any(limit.is_measured for limit in limits)
        self.gates = np.arange(len(choices)) if gates is None else gates
        self._costs = [limit.cost for limit in limits]
        self._most = np.array([limit.most for limit in limits])
        self.min_levels = np.array([options[0] for options in choices], dtype=np.int64)
        self.max_levels = np.array([options[-1] for options in choices], dtype=np.int64)
        if not self.fits(self.min_levels):
            raise ValueError("no plan meets the limits")

        self._jumps = np.array([self._largest_jump(index) for index in range(len(choices))]).reshape(-1, len(limits))
        allowed = SLACK * np.array([limit.original for limit in limits])
        # Where every group is fine enough, a tighter window wastes less and forbids nothing more.
        largest = self._jumps.max(0, initial=0)
        # An estimate is not worth an enumeration, so its window is as wide as any step.
        allowed = np.where([limit.is_measured for limit in limits], np.maximum(allowed, largest), allowed)
        self._set_slack(np.clip(largest, SLACK * self._most, allowed))
        while not self._can_fill(self.min_levels, self.max_levels, [MAX_TRIALS]):
            self._set_slack(np.maximum(1.5 * self._slack, 1e-9))

    def costs(self, widths: np.ndarray) -> np.ndarray:
        """Each limit's cost, on a new last axis."""
        return np.stack([cost(widths) for cost in self._costs], axis=-1)

    def follow(self, widths: np.ndarray) -> np.ndarray:
        """With every group of a dropped block at 0."""
        return np.asarray(widths * (widths[..., self.gates] > 0))

    def exceeded(self, widths: np.ndarray) -> np.ndarray:
        return self.costs(widths) > self._most

    def fits(self, widths: np.ndarray) -> np.ndarray:
        return np.asarray(~self.exceeded(widths).any(-1))

    def feasible(self, chosen: Sequence[int]) -> np.ndarray:
        """The widths that the next group may take, after the widths `chosen` for those before it."""
        fitting, fills = self._candidates(chosen)
        return fitting[[row for row in range(len(fitting)) if fills(row)] or [-1]]

    def step(self, chosen: Sequence[int], wanted: float) -> int:
        """The feasible width nearest to `wanted`; of two, the wider. It looks ahead only until it has found that."""
        fitting, fills = self._candidates(chosen)
        return int(fitting[next(filter(fills, np.lexsort((-fitting, np.abs(fitting - wanted)))), -1)])

    def admit(self, wanted: Sequence[float]) -> list[int]:
        """The widths that an episode ends with when it asks for `wanted`."""
        chosen: list[int] = []
        for width in wanted:
            chosen.append(self.step(chosen, width))
        return chosen

    def _candidates(self, chosen: Sequence[int]) -> tuple[np.ndarray, Callable[[int], bool]]:
        """The next group's widths that can keep every limit, and a test of whether the n-th can end in the window."""
        index, options = len(chosen), self.choices[len(chosen)]
        if self.gates[index] < index and not chosen[self.gates[index]]:
            return np.zeros(1, dtype=np.int64), lambda row: True
        least, most = self.min_levels.copy(), self.max_levels.copy()
        least[:index] = most[:index] = chosen
        must_enumerate = max(self._coarse, default=-1) > index
        if not self.is_measured and not must_enumerate:
            # For most groups of a deep network the wall is far, and the two extremes show that.
            least[index], most[index] = options[-1], options[0]
            if self.fits(least) and self._is_full(most):
                return options, lambda row: True
        options = options[self.fits(_vary(least, index, options))]
        lows, highs = _vary(least, index, options), _vary(most, index, options)
        is_full = self._is_full(highs)

        def fills(row: int) -> bool:
            return is_full[row] and (not must_enumerate or self._can_fill(lows[row], highs[row], [MAX_TRIALS]))

        return options, fills

    def _set_slack(self, slack: np.ndarray) -> None:
        self._slack = slack
        coarseness = (self._jumps / np.maximum(slack, 1e-9)).max(1)
        self._coarse = [int(index) for index in np.argsort(-coarseness, kind="stable") if coarseness[index] > 1]

    def _largest_jump(self, index: int) -> np.ndarray:
        costs = self.costs(_vary(self.max_levels, index, self.choices[index]))
        return np.asarray(np.diff(costs, axis=0).max(0, initial=0))

    def _is_full(self, widths: np.ndarray) -> np.ndarray:
        return np.asarray((self.costs(widths) >= self._most - self._slack).any(-1))

    def _can_fill(self, least: np.ndarray, most: np.ndarray, trials: list[int]) -> bool:
        """Whether some plan between `least`, which fits, and `most` ends in the window."""
        if not self._is_full(most):
            return False
        index = next((index for index in self._coarse if least[index] < most[index]), None)
        trials[0] -= 1
        if index is None or trials[0] < 0:
            return True
        lows, highs = _vary(least, index, self.choices[index]), _vary(most, index, self.choices[index])
        rows = np.flatnonzero(self.fits(lows) & self._is_full(highs))
        # The middle leaves the most room on both sides, so it is the likeliest to succeed.
        rows = rows[np.argsort(np.abs(np.arange(len(rows)) - len(rows) // 2), kind="stable")]
        return any(self._can_fill(lows[row], highs[row], trials) for row in rows)


def _vary(widths: np.ndarray, index: int, options: np.ndarray) -> np.ndarray:
    """One copy of `widths` for each option of one group."""
    rows = np.tile(widths, (len(options), 1))
    rows[:, index] = options
    return rows
