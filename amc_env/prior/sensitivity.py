"""What cutting each group, and dropping each block, is expected to do to the outputs."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np

from amc_env.analysis.analyze import Analysis
from amc_env.prior.allocation import sensitivity_widths
from amc_env.wall import Wall

# Beyond this many groups or blocks, several share a trial.
MAX_PROBES = 48
# Trying blocks the other way ends after this many, or after this many in a row that gain less than this share.
MAX_FLIPS = 32
PATIENCE = 6
MIN_GAIN = 0.01
FORCE = 1e6
Probe = Callable[[Sequence[int]], float]


def measure_harm(analysis: Analysis, wall: Wall, losses: Sequence[np.ndarray], probe: Probe) -> list[np.ndarray]:
    """For each group and width, the divergence from cutting that group alone. `probe` gives a plan's.

    The `losses` of fit give each curve its shape, and one trial at half width its height. A block's first group has
    at 0 the harm of dropping it: where its groups' curves end or, under a latency budget, from a trial of its own.
    """
    free = [index for index, options in enumerate(wall.choices) if len(options) > 1]
    heights = np.zeros(len(losses))
    for bundle in _bundles(free):
        widths = analysis.widths
        for index in bundle:
            widths[index] = _probe_width(losses[index], analysis.groups[index].step)
        heights[bundle] = probe(widths) / max(sum(losses[index][widths[index]] for index in bundle), 1e-12)
    sensitivity = [curve * height for curve, height in zip(losses, heights, strict=True)]
    for index, gate in enumerate(wall.gates):
        if gate != index:
            sensitivity[gate][0], sensitivity[index][0] = max(sensitivity[gate][0], sensitivity[index][0]), 0

    if wall.is_measured:
        for bundle in _bundles(np.flatnonzero(wall.min_levels == 0).tolist()):
            _try_dropping(bundle, analysis, wall, sensitivity, probe)
    return sensitivity


def settle_blocks(wall: Wall, sensitivity: Sequence[np.ndarray], probe: Probe) -> list[int]:
    """The sensitivity widths, improved by trying blocks the other way: dropped if they are kept, and kept if dropped.

    Harms do not add up here, since a layer can stand in for one dropped block better than for several. So each
    trial is a whole plan within the budget, and what it shows corrects that block's entry in `sensitivity`.
    """

    def expected(widths: Sequence[int]) -> float:
        return float(sum(curve[width] for curve, width in zip(sensitivity, widths, strict=True)))

    def flipped(gate: int) -> list[int]:
        forced = [curve.copy() for curve in sensitivity]
        for index, is_dropped in (decided | {gate: best[gate] > 0}).items():
            forced[index][0] = -FORCE if is_dropped else FORCE
        return sensitivity_widths(wall, forced)

    best, decided = sensitivity_widths(wall, sensitivity), dict[int, bool]()
    gates = np.flatnonzero(wall.min_levels == 0).tolist()
    if not gates:
        return best
    least, failures = probe(best), 0
    for gate in _by_promise(gates, best, wall, sensitivity)[:MAX_FLIPS]:
        widths = flipped(gate)
        if (widths[gate] > 0) == (best[gate] > 0):  # the budget leaves no choice
            continue
        measured = probe(widths)
        surprise = (measured - least) * expected(best) / max(least, 1e-12) - (expected(widths) - expected(best))
        sensitivity[gate][0] = max(sensitivity[gate][0] + (-surprise if widths[gate] else surprise), 0)
        if measured < least * (1 - MIN_GAIN):
            best, least, failures = widths, measured, 0
        elif (failures := failures + 1) == PATIENCE:
            break
        decided[gate] = not best[gate]
    return best


def _by_promise(gates: list[int], widths: list[int], wall: Wall, sensitivity: Sequence[np.ndarray]) -> list[int]:
    """First the blocks that are dropped at the highest price, and those that are kept at the lowest, in turn."""

    def price(gate: int) -> float:
        inner, kept = np.flatnonzero(wall.gates == gate).tolist(), np.array(widths)
        kept[inner] = kept[inner] if widths[gate] else wall.max_levels[inner]
        gone = kept * (wall.gates != gate)
        saved = ((wall.costs(kept) - wall.costs(gone)) / np.maximum(wall.costs(wall.max_levels), 1e-9)).sum()
        return float(
            (sensitivity[gate][0] - sum(sensitivity[index][kept[index]] for index in inner)) / max(saved, 1e-12)
        )

    ranked = sorted(gates, key=price)
    pairs = zip_longest([i for i in reversed(ranked) if not widths[i]], [i for i in ranked if widths[i]])
    return [gate for pair in pairs for gate in pair if gate is not None]


def _try_dropping(
    bundle: np.ndarray, analysis: Analysis, wall: Wall, sensitivity: list[np.ndarray], probe: Probe
) -> None:
    widths = np.array(analysis.widths)
    widths[bundle] = 0
    expected = np.array([sensitivity[index][0] for index in bundle]) + 1e-12
    for gate, measured in zip(bundle, probe(wall.follow(widths).tolist()) * expected / expected.sum(), strict=True):
        for index in np.flatnonzero(wall.gates == gate):
            sensitivity[index].clip(max=measured, out=sensitivity[index])  # no width is worse than none
        sensitivity[gate][0] = measured


def _bundles(indices: Sequence[int]) -> list[np.ndarray]:
    return np.array_split(indices, min(len(indices), MAX_PROBES)) if indices else []


def _probe_width(losses: np.ndarray, step: int) -> int:
    """Half the width, or less where half the channels are so redundant that nothing could be measured."""
    noticeable = np.flatnonzero(losses >= 0.02 * losses[0])
    return max(min((len(losses) - 1) // 2, int(noticeable[-1])) // step, 1) * step
