"""The layer embedding: what the agent sees of a group (after He et al., 2018, section 3.2)."""

import math
from collections.abc import Sequence

import numpy as np

from amc_env.analysis.analyze import Analysis
from amc_env.graph.groups import Group
from amc_env.graph.layers import Layer
from amc_env.recovery.ranking import consumers_of

FEATURES = (
    "index",
    "kind",
    "input channels",
    "output channels",
    "stride",
    "kernel",
    "weight size",
    "MACs",
    "sensitivity",
    "cost removed",
    "cost ahead",
    "previous action",
)
KINDS = {"plain": 0.0, "inside a residual block": 1 / 3, "depthwise": 2 / 3, "residual": 1.0}


def embed_groups(analysis: Analysis, sensitivities: Sequence[float]) -> np.ndarray:
    """The features that no action changes, a row for each group, each divided by its largest value."""
    layers = {layer.name: layer for layer in analysis.program.layers}
    macs, params = (analysis.costs[cost].shares(analysis.widths) for cost in ("macs", "params"))
    rows = []
    for index, group in enumerate(analysis.groups):
        inputs = stride = kernel = 1
        if first := layers.get(group.producers[0]):
            inputs = len(analysis.program.layer_channels(first).inputs)
            if first.window:
                stride, kernel = max(first.window.stride), math.prod(first.window.kernel)
        kind = KINDS[_kind(analysis, group, layers)]
        rows.append(
            [
                index,
                kind,
                inputs,
                group.width,
                stride,
                kernel,
                params[index],
                macs[index],
                sensitivities[index],
            ]
        )
    features = np.array(rows, dtype=np.float64)
    largest = features.max(0)
    largest[FEATURES.index("kind")] = 1
    return features / np.where(largest > 0, largest, 1)


def _kind(analysis: Analysis, group: Group, layers: dict[str, Layer]) -> str:
    if analysis.pattern:
        return "inside a residual block" if layers[group.name].shortcut else "plain"
    if len(group.producers) > 1:
        return "residual"
    if any(
        1 < layers[name].groups == len(analysis.program.layer_channels(layers[name]).inputs)
        for name in group.layers
        if name in layers
    ):
        return "depthwise"
    inside = any(layer.shortcut for layer in consumers_of(analysis.program, group))
    return "inside a residual block" if inside else "plain"
