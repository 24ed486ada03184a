"""A network as sparse weights see it: each layer is a group, and its width is the share of its weights that stay."""

import math
from dataclasses import replace

import numpy as np

from amc_env.analysis.analyze import Analysis
from amc_env.analysis.costs import ONE, Cost, Table
from amc_env.errors import InputError
from amc_env.graph.groups import Group
from amc_env.graph.layers import Layer
from amc_env.sparsity.pattern import Pattern

# A layer's original width: its share is set in hundredths, or in blocks where it has fewer.
LEVELS = 100


def by_layer(analysis: Analysis, pattern: Pattern | None) -> Analysis:
    """Zeros save no MACs in dense kernels, so only the parameters count down. With no `pattern`, nothing changes."""
    if pattern is None:
        return analysis
    groups, locked, counts = list[Group](), list[Group](), []
    for layer in analysis.program.layers:
        outputs, *rest = analysis.program.trace.shapes[layer.weight]
        allowed = _allowed(outputs, math.prod(rest), pattern)
        group = Group(layer.name, len(allowed) - 1, (layer.name,), (layer.name,), _lock(layer, rest, allowed, pattern))
        (locked if group.lock else groups).append(group)
        counts += [] if group.lock else [allowed]
    if not groups:
        why = f" ({locked[0].name}: {locked[0].lock})" if locked else ""
        raise InputError(f"the granularity {pattern} is impossible in every layer{why}: give a smaller block")
    costs: dict[str, Cost | Table] = {
        "macs": Cost.from_terms({(ONE, ONE): analysis.macs}),
        "params": Table(analysis.params - sum(int(allowed[-1]) for allowed in counts), counts),
    }
    return replace(analysis, groups=tuple(groups), locked=tuple(locked), blocks=(), costs=costs, pattern=pattern)


def _allowed(outputs: int, rest: int, pattern: Pattern) -> np.ndarray:
    """For each width, the most weights that may be non-zero: never less than a block, and whole ones if all are."""
    if pattern.is_two_of_four:
        return outputs * np.array([0, rest // 4 * 2 + min(rest % 4, 2), rest])
    blocks, size = math.prod(pattern.grid(outputs, rest)), min(pattern.rows, outputs) * min(pattern.columns, rest)
    levels, unit = min(blocks, LEVELS), size if blocks * size == outputs * rest else 1
    counts = np.arange(levels + 1) * (outputs * rest // unit) // levels * unit
    return np.where(np.arange(levels + 1) > 0, np.maximum(counts, size), 0)


def _lock(layer: Layer, rest: list[int], allowed: np.ndarray, pattern: Pattern) -> str | None:
    if layer.window and layer.window.transposed:
        return "a transposed convolution"
    if layer.groups > 1 and rest[0] == 1:
        return "a depthwise convolution, whose few weights all matter"
    return f"too small for {pattern}" if allowed[1] == allowed[-1] else None
