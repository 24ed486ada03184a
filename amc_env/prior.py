"""Widths that need no search: the baselines, and the point that the agents start from."""

from collections.abc import Sequence

import numpy as np

from amc_env.wall import Wall


def uniform_widths(wall: Wall, original: Sequence[int]) -> list[int]:
    """As nearly one preserve ratio as the choices allow: the group with the highest ratio gives way first."""
    widths = wall.most_widths.copy()
    while not wall.fits(widths):
        ratios = [
            (width + _below(options, width)) / full if width > options[0] else -1
            for width, options, full in zip(widths, wall.choices, original, strict=True)
        ]
        index = int(np.argmax(ratios))
        widths[index] = _below(wall.choices[index], widths[index])
    return wall.admit(widths.tolist())


def sensitivity_widths(wall: Wall, harm: Sequence[np.ndarray]) -> list[int]:
    """Greedily take the step that harms least for what it saves. `harm[g][w]` is group g's at width w."""
    widths = wall.most_widths.copy()
    whole = np.maximum(wall.costs(widths), 1)

    def price(steps: list[int], weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For moving each group alone to its entry of `steps`: the plans, and the harm for a unit of cost."""
        plans = np.where(np.eye(len(widths), dtype=bool), steps, widths)
        saved = (wall.costs(widths) - wall.costs(plans)) @ weights
        added = np.array([curve[new] - curve[old] for curve, new, old in zip(harm, steps, widths, strict=True)])
        return plans, np.divide(added, saved, out=np.full(len(widths), np.nan), where=saved != 0)

    while not wall.fits(widths):
        steps = [_below(options, width) for options, width in zip(wall.choices, widths, strict=True)]
        plans, prices = price(steps, wall.exceeded(widths) / whole)
        widths = plans[np.nanargmin(prices)]
    while True:  # the last step may have saved more than was needed
        steps = [_above(options, width) for options, width in zip(wall.choices, widths, strict=True)]
        plans, prices = price(steps, 1 / whole)
        prices[~wall.fits(plans)] = np.nan
        if np.isnan(prices).all():
            return wall.admit(widths.tolist())
        widths = plans[np.nanargmax(prices)]


def _below(options: np.ndarray, width: int) -> int:
    return int(options[max(int(options.searchsorted(width)) - 1, 0)])


def _above(options: np.ndarray, width: int) -> int:
    return int(options[min(int(options.searchsorted(width)) + 1, len(options) - 1)])
