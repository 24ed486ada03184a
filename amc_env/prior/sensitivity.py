"""Sensitivity: the divergence at the network's output that one decision causes when all others stay whole."""

from collections.abc import Callable, Sequence

import numpy as np

from amc_env.analysis.analyze import Analysis
from amc_env.wall import Wall

# A *probe* measures the divergence of one plan. With more decisions than this, each probe cuts several consecutive
# decisions at once.
MAX_PROBES = 48
# Gives the measured divergence for each vector of levels.
Probe = Callable[[Sequence[Sequence[int]]], list[float]]


def measure_sensitivities(
    analysis: Analysis, wall: Wall, errors: Sequence[np.ndarray], probe: Probe
) -> list[np.ndarray]:
    """s[i][level] = errors[i][level] * d / errors[i][p], where d is the divergence measured with decision i at level p.

    So the layers' reconstruction `errors` give each curve its shape, and one probe at about half size gives its scale.
    A gate's entry at level 0 is the sensitivity of dropping its block: the largest of the block's curves at 0. Under a
    latency budget, where dropping blocks matters most, that entry is measured by a probe of its own.
    """
    bundles = _bundles([index for index, options in enumerate(wall.choices) if len(options) > 1])
    probed = np.array([_probe_level(curve, d.step) for curve, d in zip(errors, analysis.decisions, strict=True)])
    scales = np.zeros(len(errors))
    divergences = probe([_with_levels(analysis.sizes, bundle, probed[bundle]).tolist() for bundle in bundles])
    for bundle, divergence in zip(bundles, divergences, strict=True):
        scales[bundle] = divergence / max(sum(errors[index][probed[index]] for index in bundle), 1e-12)
    curves = [curve * scale for curve, scale in zip(errors, scales, strict=True)]
    for index, gate in enumerate(wall.gates):
        if gate != index:
            curves[gate][0], curves[index][0] = max(curves[gate][0], curves[index][0]), 0
    return _with_measured_drops(curves, analysis, wall, probe) if wall.has_estimate else curves


def _with_measured_drops(curves: list[np.ndarray], analysis: Analysis, wall: Wall, probe: Probe) -> list[np.ndarray]:
    """`curves` with each gate's entry at level 0 replaced by the divergence measured with its block dropped.

    If one probe drops several blocks, its divergence is divided among them in proportion to their old entries.
    """
    bundles, curves = _bundles(np.flatnonzero(wall.min_levels == 0).tolist()), list(curves)
    divergences = probe([wall.apply_gates(_with_levels(analysis.sizes, bundle, 0)).tolist() for bundle in bundles])
    for bundle, divergence in zip(bundles, divergences, strict=True):
        expected = np.array([curves[gate][0] for gate in bundle]) + 1e-12
        for gate, measured in zip(bundle, divergence * expected / expected.sum(), strict=True):
            for index in np.flatnonzero(wall.gates == gate):
                curves[index] = curves[index].clip(max=measured)  # narrowing a block is never worse than dropping it
            curves[gate][0] = measured
    return curves


def _with_levels(sizes: Sequence[int], indices: np.ndarray, values: np.ndarray | int) -> np.ndarray:
    levels = np.array(sizes)
    levels[indices] = values
    return levels


def _bundles(indices: Sequence[int]) -> list[np.ndarray]:
    return np.array_split(indices, min(len(indices), MAX_PROBES)) if indices else []


def _probe_level(errors: np.ndarray, step: int) -> int:
    """Half the size, or lower if the error there is too small to measure: under 2% of the error at level 0."""
    noticeable = np.flatnonzero(errors >= 0.02 * errors[0])
    return max(min((len(errors) - 1) // 2, int(noticeable[-1])) // step, 1) * step
