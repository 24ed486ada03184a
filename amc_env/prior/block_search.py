"""The `Prior`: the greedy allocation, improved by a local search over which blocks are dropped."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from amc_env.prior.allocation import greedy_levels
from amc_env.prior.sensitivity import Probe
from amc_env.wall import Wall

# The search stops after `MAX_FLIPS`, or after `PATIENCE` flips in a row that lower the divergence too little.
MAX_FLIPS = 32
PATIENCE = 6
MIN_GAIN = 0.01
# The proxy refit gives the layer before a dropped block four iterations instead of one, so it underestimates such a
# plan's divergence by a few percent. A flip that drops a block must therefore gain this much.
MIN_DROP_GAIN = 0.04
# A sensitivity of this size makes the greedy allocation keep a block, and its negative makes it drop the block.
FORCE = 1e6


@dataclass(frozen=True)
class Prior:
    """The `levels` that a search starts from, and each decision's `sensitivities` by level.

    With `--prior none` nothing `is_measured`: the levels are uniform, and the curves are reconstruction errors.
    """

    levels: list[int]
    sensitivities: list[np.ndarray]
    is_measured: bool = True


def search_blocks(wall: Wall, sensitivities: Sequence[np.ndarray], probe: Probe) -> Prior:
    """Flip one block at a time between kept and dropped, allocate the budget again, and keep the flips that help.

    The sensitivities of dropped blocks do not add up, because a layer can make up for one dropped block better than
    for several. So each flip is measured on a whole plan. The measurement also corrects that block's sensitivity.
    """
    curves, is_dropped = [curve.copy() for curve in sensitivities], dict[int, bool]()
    best, gates = greedy_levels(wall, curves), np.flatnonzero(wall.min_levels == 0).tolist()
    if not gates:
        return Prior(best, curves)

    def expected(levels: Sequence[int]) -> float:
        return float(sum(curve[level] for curve, level in zip(curves, levels, strict=True)))

    def flipped(gate: int) -> list[int]:
        forced = [curve.copy() for curve in curves]
        for index, drop in (is_dropped | {gate: best[gate] > 0}).items():
            forced[index][0] = -FORCE if drop else FORCE
        return greedy_levels(wall, forced)

    # The plan that drops no block competes too, because the flips change only one block at a time.
    kept = greedy_levels(wall, [np.r_[FORCE, curve[1:]] for curve in curves])
    (lowest, lowest_kept), failures = probe([best, kept]), 0
    if lowest_kept < lowest:
        best, lowest, is_dropped = kept, lowest_kept, dict.fromkeys(gates, False)
    for gate in _flip_order(gates, best, wall, curves)[:MAX_FLIPS]:
        levels = flipped(gate)
        if (levels[gate] > 0) == (best[gate] > 0):  # the budget does not allow this flip
            continue
        (measured,) = probe([levels])
        # The measured change, in the units of the curves, minus the change that the curves predicted.
        residual = (measured - lowest) * expected(best) / max(lowest, 1e-12) - (expected(levels) - expected(best))
        curves[gate][0] = max(curves[gate][0] + (-residual if levels[gate] else residual), 0)
        if measured < lowest * (1 - (MIN_GAIN if levels[gate] else MIN_DROP_GAIN)):
            best, lowest, failures = levels, measured, 0
        elif (failures := failures + 1) == PATIENCE:
            break
        is_dropped[gate] = not best[gate]
    return Prior(best, curves)


def _flip_order(gates: list[int], levels: list[int], wall: Wall, curves: Sequence[np.ndarray]) -> list[int]:
    """The gates in the order in which to try flipping them, alternating between dropped and kept blocks.

    Blocks are ranked by the sensitivity that dropping them adds, divided by the cost that it saves. Dropped blocks are
    tried from the highest ratio down, and kept ones from the lowest up.
    """

    def marginal_error(gate: int) -> float:
        inner, kept = np.flatnonzero(wall.gates == gate).tolist(), np.array(levels)
        kept[inner] = kept[inner] if levels[gate] else wall.max_levels[inner]
        without = kept * (wall.gates != gate)
        saved = ((wall.costs(kept) - wall.costs(without)) / np.maximum(wall.costs(wall.max_levels), 1e-9)).sum()
        return float((curves[gate][0] - sum(curves[index][kept[index]] for index in inner)) / max(saved, 1e-12))

    ranked = sorted(gates, key=marginal_error)
    pairs = zip_longest([i for i in reversed(ranked) if not levels[i]], [i for i in ranked if levels[i]])
    return [gate for pair in pairs for gate in pair if gate is not None]
