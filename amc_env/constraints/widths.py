"""The widths that each group may take, after rounding, bounds and exclusions."""

import math
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np

from amc_env.constraints.bounds import Bounds, as_patterns, parse_bounds
from amc_env.errors import InputError, suggest
from amc_env.graph.blocks import Block, is_within
from amc_env.graph.groups import Group

# Kernels like multiples of 8, but a narrow group takes finer steps so that it has this many choices.
COARSEST_STEP = 8
MIN_CHOICES = 16
# Under a latency budget each choice has to be measured, and finer ones are seldom faster.
COARSEST_TIMED_STEP = 16
MIN_TIMED_CHOICES = 8


def default_step(width: int, is_timed: bool = False) -> int:
    step, choices = (COARSEST_TIMED_STEP, MIN_TIMED_CHOICES) if is_timed else (COARSEST_STEP, MIN_CHOICES)
    while step > 1 and width < step * choices:
        step //= 2
    return step


def nearest(options: np.ndarray, wanted: float) -> int:
    """The option nearest to `wanted`; of two, the wider."""
    return int(options[::-1][np.abs(options[::-1] - wanted).argmin()])


def allowed_widths(
    groups: Sequence[Group],
    locked: Sequence[Group] = (),
    bounds: Bounds = (),
    exclude: Iterable[str] = (),
    round_to: int | None = None,
    blocks: Sequence[Block] = (),
    is_timed: bool = False,
) -> list[np.ndarray]:
    """For each group, its rising choices. A later bound overrides an earlier one, and an exclusion both.

    The first group of each of `blocks` may be 0, unless a pattern keeps something of a layer in that block.
    """
    ranges = {group.name: (0.0, 1.0) for group in groups}
    layers = list({layer for group in (*groups, *locked) for layer in group.layers})
    held: dict[str, bool] = {}
    for pattern, ratios in [
        *parse_bounds(bounds).items(),
        *((name, (1.0, 1.0)) for name in as_patterns(exclude)),
    ]:
        matched = [group.name for group in (*groups, *locked) if _matches((group.name, *group.producers), pattern)]
        # A depthwise layer or a norm writes no group of its own.
        matched = matched or [group.name for group in (*groups, *locked) if _matches(group.layers, pattern)]
        if not matched:
            raise InputError(
                f"the pattern {pattern!r} matches no group{suggest(pattern, ranges)}: "
                "`amc inspect` or analyze() lists their names"
            )
        ranges |= dict.fromkeys(matched, ratios)
        held |= {layer: ratios[0] > 0 for layer in layers if _matches([layer], pattern)}
    kept = [layer for layer, is_held in held.items() if is_held]
    optional = {
        block.groups[0]
        for block in blocks
        if not any(ranges[name][0] for name in block.groups) and not any(is_within(name, block.name) for name in kept)
    }
    return [
        np.array([0] * (group.name in optional) + _choices(group, *ranges[group.name], round_to, is_timed))
        for group in groups
    ]


def _matches(layers: Sequence[str], pattern: str) -> bool:
    """A pattern names a layer, or a module that holds one."""
    return any(fnmatchcase(name, p) for name in layers for p in (pattern, f"{pattern}.*"))


def _choices(group: Group, low: float, high: float, round_to: int | None, is_timed: bool) -> list[int]:
    least, most = max(math.ceil(low * group.width - 1e-9), 1), math.floor(high * group.width + 1e-9)
    rounded = math.lcm(round_to or default_step(group.width, is_timed), group.step)
    steps = [rounded] if round_to else [rounded, group.step] if 4 * rounded <= group.width else [group.step]
    for step in steps:
        choices = [width for width in range(least, most + 1) if width % step == 0 or width == group.width]
        if choices:
            return choices
    raise InputError(
        f"no width of {group.name} ({group.width} channels) lies in {low:g}:{high:g}"
        + (f" and is a multiple of {round_to}" if round_to else "")
        + ": widen its bounds"
    )
