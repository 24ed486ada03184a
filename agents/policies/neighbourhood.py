"""The agents' search space: action lists near the prior that spend the whole budget."""

from collections.abc import Sequence

import numpy as np

from amc_env.constraints.widths import nearest
from amc_env.wall import Wall

# Agents stay within this distance of the prior's preserve ratios. An agent that starts from scratch learns to keep
# everything in the early layers, and the wall then has to cut the last layers to their minimum.
REACH = 0.25
BISECTIONS = 12
# A block that the prior keeps is dropped if its gate's offset is below DROPPING_OFFSET. A block that the prior drops is
# restored if that offset is at least RETURNING_OFFSET. Both are far from 0, so exploration seldom makes such a large
# change. If the prior drops no block, the agents cannot drop any.
DROPPING_OFFSET = -0.8
RETURNING_OFFSET = 0.6


class Neighbourhood:
    """Preserve ratio = the prior's ratio + `reach` * *offset*. Arrays of offsets have a column for each decision.

    A block that the prior drops comes back at about the prior's mean ratio: a narrow one would add latency for
    little accuracy.
    """

    def __init__(
        self,
        wall: Wall,
        original: Sequence[int],
        prior: Sequence[int],
        sensitivity: Sequence[np.ndarray],
        reach: float = REACH,
    ) -> None:
        self._reach = reach
        self._wall, self._original, self._prior, self._sensitivity = (
            wall,
            np.array(original),
            np.array(prior),
            sensitivity,
        )
        self._nearest = [
            np.array([nearest(options[options > 0], level) for level in range(size + 1)])
            for options, size in zip(wall.choices, original, strict=True)
        ]
        is_kept, ratios = self._prior > 0, self._prior / self._original
        usual = ratios[is_kept].mean() if is_kept.any() else 0.5
        self._centre = np.where(is_kept, ratios, usual - reach * RETURNING_OFFSET * (wall.min_levels == 0))
        flipping = np.where(is_kept, DROPPING_OFFSET, RETURNING_OFFSET)
        self._min_kept_offset = np.where((wall.min_levels > 0) | is_kept.all(), -np.inf, flipping)
        #: For each decision, d(cost) / d(offset) divided by the prior's cost, averaged over the limited costs.
        self.marginal_costs = self._marginal_costs()

    def __len__(self) -> int:
        return len(self._prior)

    def ratios(self, offsets: np.ndarray) -> np.ndarray:
        return np.asarray(self._levels(np.atleast_2d(offsets)).reshape(offsets.shape) / self._original)

    def offsets(self, ratios: Sequence[float] | np.ndarray) -> np.ndarray:
        kept = np.maximum((np.asarray(ratios) - self._centre) / self._reach, self._min_kept_offset)
        return np.where(np.asarray(ratios) > 0, kept, np.where(self._min_kept_offset == DROPPING_OFFSET, -1.0, 0.0))

    def project_to_budget(self, offsets: np.ndarray) -> np.ndarray:
        """Add one constant to each row, found by bisection, so that the row just fits. Then round to allowed levels.

        Otherwise the wall would make the last decisions absorb all of the earlier ones' excess or shortfall.
        """
        low, high = np.full((len(offsets), 1), -2.0), np.full((len(offsets), 1), 2.0)
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            fits = self._wall.fits(self._levels((offsets + middle).clip(-1, 1)))[:, None]
            low, high = np.where(fits, middle, low), np.where(fits, high, middle)
        return self.offsets(self._levels((offsets + low).clip(-1, 1)) / self._original)

    def project_to_wall(self, offsets: np.ndarray) -> np.ndarray:
        """One row of offsets after the wall, which also fills any budget that the row leaves unused."""
        return self.offsets(self._wall.project(self._levels(offsets[None])[0].tolist()) / self._original)

    def sensitivity(self, offsets: np.ndarray) -> np.ndarray:
        """The divergence that the prior's curves expect each offset to add."""
        levels = self._levels(offsets).T
        return np.stack(
            [curve[new] - curve[old] for curve, new, old in zip(self._sensitivity, levels, self._prior, strict=True)], 1
        )

    def _marginal_costs(self) -> np.ndarray:
        ends = [self._levels(sign * RETURNING_OFFSET * np.eye(len(self))) for sign in (-1, 1)]
        spent = (self._wall.costs(ends[1]) - self._wall.costs(ends[0])) / np.maximum(
            self._wall.costs(self._prior), 1e-9
        )
        moved = np.diagonal(self.offsets(ends[1] / self._original) - self.offsets(ends[0] / self._original))
        return np.asarray(spent.mean(-1) / np.where(moved > 0, moved, np.inf))

    def _levels(self, offsets: np.ndarray) -> np.ndarray:
        wanted = ((self._centre + self._reach * offsets).clip(0, 1) * self._original).round().astype(np.int64)
        levels = np.stack([table[column] for table, column in zip(self._nearest, wanted.T, strict=True)], 1)
        return self._wall.apply_gates(levels * (offsets >= self._min_kept_offset))
