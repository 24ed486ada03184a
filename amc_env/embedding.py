"""The layer embedding: the agent's observation of the next decision (after He et al., 2018, section 3.2)."""

from collections.abc import Sequence

import numpy as np

from amc_env.analysis.analyze import Analysis
from amc_env.wall import Limit, Wall

FEATURES = (
    "index",
    "structure",
    "input channels",
    "output channels",
    "stride",
    "kernel",
    "parameters",
    "MACs",
    "sensitivity",
    "cost removed",
    "cost ahead",
    "previous action",
)
# `Pruning-v1` observes these too.
MEASURED_FEATURES = ("error", "MACs left", "parameters left", "latency left", "prior's action", "forecast")
STRUCTURES = {"plain": 0.0, "inside a residual block": 1 / 3, "depthwise": 2 / 3, "residual": 1.0}


def static_features(analysis: Analysis, sensitivities: Sequence[np.ndarray] | None) -> np.ndarray:
    """The first nine `FEATURES`, with a row for each decision. Each but "structure" is divided by its maximum.

    "parameters" and "MACs" are those of all layers that the decision touches, and "sensitivity" is taken at half size.
    Without `sensitivities` it is 0.
    """
    macs, params = (analysis.costs[cost].shares(analysis.sizes) for cost in ("macs", "params"))
    rows = []
    for index, decision in enumerate(analysis.decisions):
        layer = decision.features(analysis.program)
        sensitivity = sensitivities[index][decision.size // 2] if sensitivities else 0
        shape = layer.inputs, decision.size, layer.stride, layer.kernel
        rows.append([index, STRUCTURES[layer.structure], *shape, params[index], macs[index], sensitivity])
    features = np.array(rows, dtype=np.float64)
    largest = features.max(0)
    largest[FEATURES.index("structure")] = 1
    return features / np.where(largest > 0, largest, 1)


def dynamic_features(limit: Limit, sizes: list[int], chosen: list[int]) -> np.ndarray:
    """The last three `FEATURES`, once the first decisions have taken the levels `chosen`.

    Let C be the limit's cost with the levels `chosen` and the remaining decisions unpruned, and C0 the same cost with
    every decision after the next one at level 0. "cost removed" is 1 - C / C(unpruned), and "cost ahead" is
    (C - C0) / C(unpruned).
    """
    decided = len(chosen)
    now = chosen + sizes[decided:]
    emptied = now[: decided + 1] + [0] * (len(sizes) - decided - 1)
    whole, cost, cost_if_emptied = limit.cost(np.array([sizes, now, emptied]))
    previous = chosen[-1] / sizes[decided - 1] if decided else 1.0
    return np.clip([1 - cost / whole, (cost - cost_if_emptied) / whole, previous], 0, 1)


def budgets_left(wall: Wall, chosen: Sequence[int]) -> list[float]:
    """For MACs, parameters and latency: 1 - C / limit, or 1 if it has no limit.

    C is the cost with the levels `chosen` and the remaining decisions at their lowest level.
    """
    levels = np.r_[np.array(chosen, dtype=np.int64), wall.min_levels[len(chosen) :]]
    left = {limit.name: 1 - float(limit.cost(levels)) / max(limit.maximum, 1e-12) for limit in wall.limits}
    return [left.get(name, 1.0) for name in ("macs", "params", "latency")]
