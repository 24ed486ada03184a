"""Widths that need no search: the baselines, and the point that the agents start from."""

from collections.abc import Iterable, Sequence

import numpy as np

from amc_env.wall import Wall

# How many groups have their moves priced at a time.
SHORTLIST = 32


def uniform_widths(wall: Wall, original: Sequence[int]) -> list[int]:
    """As nearly one preserve ratio as the choices allow: the group with the highest ratio gives way first.

    A block is dropped only when nothing else is left.
    """
    widths = wall.max_levels.copy()
    while not wall.fits(widths):
        ratios = [
            (width + below) / full * bool(below) if (below := _below(options, width)) < width else -1
            for width, options, full in zip(widths, wall.choices, original, strict=True)
        ]
        index = int(np.argmax(ratios))
        widths[index] = _below(wall.choices[index], widths[index])
    return wall.admit(widths.tolist())


def sensitivity_widths(wall: Wall, sensitivity: Sequence[np.ndarray], start: Sequence[int] | None = None) -> list[int]:
    """From `start`, greedily make the move that harms least for what it saves.

    `harm[g][w]` is group g's at width w. At 0 it is that of dropping the block, and its first group bears it all.
    """
    widths = wall.max_levels.copy() if start is None else np.maximum(start, wall.min_levels)
    whole = np.maximum(wall.costs(wall.max_levels), 1e-9)
    curves, firsts = np.concatenate(sensitivity), np.cumsum([0, *map(len, sensitivity[:-1])])
    # A measured cost has plateaus, which single steps would never cross.
    reach = max(map(len, wall.choices)) if wall.is_measured else 1

    def moves(indices: Iterable[int], direction: int, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """The plans that differ in one of these groups: the group, and what each adds to the harm and to the cost."""
        changes = [
            (index, width)
            for index in indices
            if widths[wall.gates[index]] or wall.gates[index] == index
            for width in _moves(wall.choices[index].tolist(), widths[index], direction, reach)
        ]
        groups, values = np.array(changes, dtype=np.int64).reshape(-1, 2).T
        plans = np.where(groups[:, None] == np.arange(len(widths)), values[:, None], widths)
        added = (curves[firsts + wall.follow(plans)] - curves[firsts + wall.follow(widths)]).sum(-1)
        return plans, groups, added, (wall.costs(plans) - wall.costs(widths)) @ weights

    # A move saves less once other groups are cut, so a group's last price is a lower bound: the dear need no new one.
    bounds = np.full(len(widths), -np.inf)
    while not wall.fits(widths):
        listed = np.sort(np.argsort(bounds, kind="stable")[:SHORTLIST])
        plans, groups, added, spent = moves(listed, -1, wall.exceeded(widths) / whole)
        prices = np.divide(added, -spent, out=np.full(len(plans), np.inf), where=spent < 0)
        bounds[listed] = np.inf
        np.minimum.at(bounds, groups, prices)
        if bounds.min() == np.inf:
            widths = wall.min_levels.copy()
        elif bounds[listed].min() == bounds.min():
            widths, moved = plans[prices.argmin()], groups[prices.argmin()]
            bounds[wall.gates == wall.gates[moved]] = -np.inf
    while True:  # the last move may have saved more than was needed
        plans, _, added, spent = moves(range(len(widths)), 1, 1 / whole)
        if not (fits := wall.fits(plans)).any():
            return wall.admit(widths.tolist())
        widths = plans[fits][np.argmin(added[fits] / np.maximum(spent[fits], 1e-12))]


def _moves(options: list[int], width: int, direction: int, reach: int) -> list[int]:
    """The nearest choices on one side. A block can be dropped from any width."""
    if direction > 0:
        return [option for option in options if option > width][:reach]
    below = [option for option in options if option < width]
    return below[-reach:] + [0] * (0 in below[:-reach])


def _below(options: np.ndarray, width: int) -> int:
    return int(options[max(int(options.searchsorted(width)) - 1, 0)])
