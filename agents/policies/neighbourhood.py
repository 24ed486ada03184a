"""Where every searching agent looks: action lists near the prior that spend the whole budget."""

from collections.abc import Sequence

import numpy as np

from amc_env.constraints.widths import nearest
from amc_env.wall import Wall

# Agents ask for no more than this distance from the prior's preserve ratios. A cold agent learns to keep everything
# early, and lets the wall gut the last layers.
REACH = 0.25
BISECTIONS = 12
# A block that the prior keeps is dropped below the first offset, and one that it drops comes back above the second:
# rarely, since either is a large move. Where the prior finds no block worth dropping, the agents drop none.
DROPPING_OFFSET = -0.8
RETURNING_OFFSET = 0.6


class Neighbourhood:
    """An *offset* of 1 is `reach` more than the prior's preserve ratio. Arrays of offsets have a column a group.

    A block that the prior drops comes back at about the prior's mean ratio: a thin one would cost time for little.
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
            np.array([nearest(options[options > 0], width) for width in range(whole + 1)])
            for options, whole in zip(wall.choices, original, strict=True)
        ]
        is_kept, ratios = self._prior > 0, self._prior / self._original
        usual = ratios[is_kept].mean() if is_kept.any() else 0.5
        self._centre = np.where(is_kept, ratios, usual - reach * RETURNING_OFFSET * (wall.min_levels == 0))
        flipping = np.where(is_kept, DROPPING_OFFSET, RETURNING_OFFSET)
        self._least_kept = np.where((wall.min_levels > 0) | is_kept.all(), -np.inf, flipping)
        #: What an offset of 1 adds to the cost, as a share of the prior's.
        self.marginal_costs = self._marginal_costs()

    def __len__(self) -> int:
        return len(self._prior)

    def ratios(self, offsets: np.ndarray) -> np.ndarray:
        return np.asarray(self._widths(np.atleast_2d(offsets)).reshape(offsets.shape) / self._original)

    def offsets(self, ratios: Sequence[float] | np.ndarray) -> np.ndarray:
        kept = np.maximum((np.asarray(ratios) - self._centre) / self._reach, self._least_kept)
        return np.where(np.asarray(ratios) > 0, kept, np.where(self._least_kept == DROPPING_OFFSET, -1.0, 0.0))

    def project_to_budget(self, offsets: np.ndarray) -> np.ndarray:
        """Each row on allowed widths, moved as a whole until it just fits.

        Left to the wall, the last groups would pay for all that the others asked too much or too little.
        """
        low, high = np.full((len(offsets), 1), -2.0), np.full((len(offsets), 1), 2.0)
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            fits = self._wall.fits(self._widths((offsets + middle).clip(-1, 1)))[:, None]
            low, high = np.where(fits, middle, low), np.where(fits, high, middle)
        return self.offsets(self._widths((offsets + low).clip(-1, 1)) / self._original)

    def project_to_wall(self, offsets: np.ndarray) -> np.ndarray:
        """What the wall makes of one row: it also fills a budget that the row leaves unused."""
        return self.offsets(self._wall.project(self._widths(offsets[None])[0].tolist()) / self._original)

    def sensitivity(self, offsets: np.ndarray) -> np.ndarray:
        """The divergence that the prior's curves expect each offset to add."""
        widths = self._widths(offsets).T
        return np.stack(
            [curve[w] - curve[at] for curve, w, at in zip(self._sensitivity, widths, self._prior, strict=True)], 1
        )

    def _marginal_costs(self) -> np.ndarray:
        ends = [self._widths(sign * RETURNING_OFFSET * np.eye(len(self))) for sign in (-1, 1)]
        spent = (self._wall.costs(ends[1]) - self._wall.costs(ends[0])) / np.maximum(
            self._wall.costs(self._prior), 1e-9
        )
        moved = np.diagonal(self.offsets(ends[1] / self._original) - self.offsets(ends[0] / self._original))
        return np.asarray(spent.mean(-1) / np.where(moved > 0, moved, np.inf))

    def _widths(self, offsets: np.ndarray) -> np.ndarray:
        wanted = ((self._centre + self._reach * offsets).clip(0, 1) * self._original).round().astype(np.int64)
        widths = np.stack([table[column] for table, column in zip(self._nearest, wanted.T, strict=True)], 1)
        return self._wall.apply_gates(widths * (offsets >= self._least_kept))
