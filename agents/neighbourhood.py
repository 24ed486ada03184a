"""Where every searching agent looks: action lists near the prior that spend the whole budget."""

from collections.abc import Sequence

import numpy as np

from amc_env.wall import Wall
from amc_env.widths import nearest

# Agents ask for no more than this distance from the prior's preserve ratios. A cold agent learns to keep everything
# early, and lets the wall gut the last layers.
REACH = 0.25
BISECTIONS = 12


class Neighbourhood:
    """An *offset* of 1 is `REACH` more than the prior's preserve ratio. Arrays of offsets have a column a group."""

    def __init__(self, wall: Wall, original: Sequence[int], prior: Sequence[int], harm: Sequence[np.ndarray]) -> None:
        self._wall, self._original, self._prior, self._harm = wall, np.array(original), np.array(prior), harm
        self._nearest = [
            np.array([nearest(options, width) for width in range(whole + 1)])
            for options, whole in zip(wall.choices, original, strict=True)
        ]
        doubled = wall.costs(self._prior * (1 + np.eye(len(prior), dtype=np.int64))) / wall.costs(self._prior) - 1
        #: What an offset of 1 adds to the cost, as a share of the prior's.
        self.prices = doubled.mean(-1) * REACH * self._original / self._prior

    def __len__(self) -> int:
        return len(self._prior)

    def ratios(self, offsets: np.ndarray) -> np.ndarray:
        return np.asarray(self._prior / self._original + REACH * offsets)

    def offsets(self, ratios: Sequence[float] | np.ndarray) -> np.ndarray:
        return np.asarray((np.asarray(ratios) - self._prior / self._original) / REACH)

    def settle(self, offsets: np.ndarray) -> np.ndarray:
        """Each row on allowed widths, moved as a whole until it just fits.

        Left to the wall, the last groups would pay for all that the others asked too much or too little.
        """
        low, high = np.full((len(offsets), 1), -2.0), np.full((len(offsets), 1), 2.0)
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            fits = self._wall.fits(self._widths((offsets + middle).clip(-1, 1)))[:, None]
            low, high = np.where(fits, middle, low), np.where(fits, high, middle)
        return self.offsets(self._widths((offsets + low).clip(-1, 1)) / self._original)

    def admit(self, offsets: np.ndarray) -> np.ndarray:
        """What the wall makes of one row: it also fills a budget that the row leaves unused."""
        return self.offsets(self._wall.admit(self._widths(offsets[None])[0].tolist()) / self._original)

    def harm(self, offsets: np.ndarray) -> np.ndarray:
        """The divergence that the prior's curves expect each offset to add."""
        widths = self._widths(offsets).T
        return np.stack([curve[w] - curve[at] for curve, w, at in zip(self._harm, widths, self._prior, strict=True)], 1)

    def _widths(self, offsets: np.ndarray) -> np.ndarray:
        wanted = (self.ratios(offsets).clip(0, 1) * self._original).round().astype(np.int64)
        return np.stack([table[column] for table, column in zip(self._nearest, wanted.T, strict=True)], 1)
