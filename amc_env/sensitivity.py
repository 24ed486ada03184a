"""What cutting each group, and dropping each block, is expected to do to the outputs."""

from collections.abc import Callable, Sequence

import numpy as np

from amc_env.analysis import Analysis
from amc_env.prior import sensitivity_widths
from amc_env.wall import Wall

# Beyond this many groups or blocks, several share a trial.
MOST_PROBES = 48
Probe = Callable[[Sequence[int]], float]


def measure_harm(analysis: Analysis, wall: Wall, losses: Sequence[np.ndarray], probe: Probe) -> list[np.ndarray]:
    """For each group and width, the divergence from cutting that group alone. `probe` gives a plan's.

    The `losses` of fit give each curve its shape, and one trial at half width its height. A block's first group has
    at 0 the harm of dropping it: at first where its groups' curves end, and measured where it may be dropped.
    """
    free = [index for index, options in enumerate(wall.choices) if len(options) > 1]
    heights = np.zeros(len(losses))
    for bundle in _bundles(free):
        widths = analysis.widths
        for index in bundle:
            widths[index] = _probe_width(losses[index], analysis.groups[index].step)
        heights[bundle] = probe(widths) / max(sum(losses[index][widths[index]] for index in bundle), 1e-12)
    harm = [curve * height for curve, height in zip(losses, heights, strict=True)]
    for index, leader in enumerate(wall.leaders):
        if leader != index:
            harm[leader][0], harm[index][0] = max(harm[leader][0], harm[index][0]), 0

    untried = set(np.flatnonzero(wall.least_widths == 0).tolist())
    for attempt in (1, 2):
        # Under a latency budget any block may be worth dropping. Under others, few are.
        suspects = set(untried)
        if untried and not wall.is_measured:
            dropped = untried & set(np.flatnonzero(np.array(sensitivity_widths(wall, harm)) == 0).tolist())
            suspects = suspects if dropped and attempt == 2 else dropped
        if not suspects:
            break
        for bundle in _bundles(sorted(suspects)):
            _try_dropping(bundle, analysis, wall, harm, probe)
        untried -= suspects
    return harm


def _try_dropping(bundle: np.ndarray, analysis: Analysis, wall: Wall, harm: list[np.ndarray], probe: Probe) -> None:
    widths = np.array(analysis.widths)
    widths[bundle] = 0
    expected = np.array([harm[index][0] for index in bundle]) + 1e-12
    for leader, measured in zip(bundle, probe(wall.follow(widths).tolist()) * expected / expected.sum(), strict=True):
        for index in np.flatnonzero(wall.leaders == leader):
            harm[index].clip(max=measured, out=harm[index])  # no width is worse than none
        harm[leader][0] = measured


def _bundles(indices: Sequence[int]) -> list[np.ndarray]:
    return np.array_split(indices, min(len(indices), MOST_PROBES)) if indices else []


def _probe_width(losses: np.ndarray, step: int) -> int:
    """Half the width, or less where half the channels are so redundant that nothing could be measured."""
    noticeable = np.flatnonzero(losses >= 0.02 * losses[0])
    return max(min((len(losses) - 1) // 2, int(noticeable[-1])) // step, 1) * step
