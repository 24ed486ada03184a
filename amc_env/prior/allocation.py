"""Allocating a budget among the decisions without a search: uniformly, or greedily by sensitivity."""

from collections.abc import Iterable, Sequence

import numpy as np

from amc_env.wall import Wall

# The number of decisions whose moves are evaluated again in each greedy step.
SHORTLIST = 32


def uniform_levels(wall: Wall, sizes: Sequence[int]) -> list[int]:
    """Levels with nearly equal preserve ratios: the decision with the highest ratio is lowered until the plan fits.

    A block is dropped only when every other decision is at its lowest level.
    """
    levels = wall.max_levels.copy()
    while not wall.fits(levels):
        ratios = [
            (level + below) / size * bool(below) if (below := _below(options, level)) < level else -1
            for level, options, size in zip(levels, wall.choices, sizes, strict=True)
        ]
        index = int(np.argmax(ratios))
        levels[index] = _below(wall.choices[index], levels[index])
    return wall.project(levels.tolist())


def greedy_levels(wall: Wall, sensitivities: Sequence[np.ndarray], start: Sequence[int] | None = None) -> list[int]:
    """From `start`, or from the whole network, repeat the move with the least added sensitivity / saved cost.

    `sensitivities[i][level]` is the divergence expected from decision i alone. A gate's entry at level 0 covers its
    whole block.
    """
    levels = wall.max_levels.copy() if start is None else np.maximum(start, wall.min_levels)
    whole = np.maximum(wall.costs(wall.max_levels), 1e-9)
    curves, starts = np.concatenate(sensitivities), np.cumsum([0, *map(len, sensitivities[:-1])])
    # Latency has plateaus that single steps would never cross, so there a move may go to any level.
    reach = max(map(len, wall.choices)) if wall.has_estimate else 1

    def moves(indices: Iterable[int], direction: int, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each move of one of these decisions: the new levels, the decision, and the added sensitivity and cost."""
        changes = [
            (index, level)
            for index in indices
            if levels[wall.gates[index]] or wall.gates[index] == index
            for level in _neighbours(wall.choices[index].tolist(), levels[index], direction, reach)
        ]
        moved, values = np.array(changes, dtype=np.int64).reshape(-1, 2).T
        rows = np.where(moved[:, None] == np.arange(len(levels)), values[:, None], levels)
        added = (curves[starts + wall.apply_gates(rows)] - curves[starts + wall.apply_gates(levels)]).sum(-1)
        return rows, moved, added, (wall.costs(rows) - wall.costs(levels)) @ weights

    # Lazy greedy: a move saves less cost once other decisions are lowered, so its added sensitivity / saved cost only
    # rises. A decision's last computed ratio is therefore a lower bound, and each step evaluates only the `SHORTLIST`
    # decisions with the lowest bounds.
    bounds = np.full(len(levels), -np.inf)
    while not wall.fits(levels):
        listed = np.sort(np.argsort(bounds, kind="stable")[:SHORTLIST])
        rows, moved, added, spent = moves(listed, -1, wall.exceeded(levels) / whole)
        marginal = np.divide(added, -spent, out=np.full(len(rows), np.inf), where=spent < 0)
        bounds[listed] = np.inf
        np.minimum.at(bounds, moved, marginal)
        if bounds.min() == np.inf:
            levels = wall.min_levels.copy()
        elif bounds[listed].min() == bounds.min():
            levels, best = rows[marginal.argmin()], moved[marginal.argmin()]
            bounds[wall.gates == wall.gates[best]] = -np.inf
    while True:  # the last move may have saved more than was needed, so raise levels again while the plan fits
        rows, _, added, spent = moves(range(len(levels)), 1, 1 / whole)
        if not (fits := wall.fits(rows)).any():
            return wall.project(levels.tolist())
        levels = rows[fits][np.argmin(added[fits] / np.maximum(spent[fits], 1e-12))]


def _neighbours(options: list[int], level: int, direction: int, reach: int) -> list[int]:
    """Up to `reach` choices above or below `level`. A gate can go to 0 from any level."""
    if direction > 0:
        return [option for option in options if option > level][:reach]
    below = [option for option in options if option < level]
    return below[-reach:] + [0] * (0 in below[:-reach])


def _below(options: np.ndarray, level: int) -> int:
    return int(options[max(int(options.searchsorted(level)) - 1, 0)])
