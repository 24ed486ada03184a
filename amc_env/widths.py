"""The widths that each group may take, after rounding, bounds and exclusions."""

import math
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np

from amc_env.errors import InputError, suggest
from amc_env.graph.groups import Group

Bounds = Mapping[str, tuple[float, float]] | Sequence[str]
# Kernels like multiples of 8, but a narrow group takes finer steps so that it has this many choices.
COARSEST_STEP = 8
LEAST_CHOICES = 16


def default_step(width: int) -> int:
    step = COARSEST_STEP
    while step > 1 and width < step * LEAST_CHOICES:
        step //= 2
    return step


def nearest(options: np.ndarray, wanted: float) -> int:
    """The option nearest to `wanted`; of two, the wider."""
    return int(options[::-1][np.abs(options[::-1] - wanted).argmin()])


def parse_bounds(bounds: Bounds) -> dict[str, tuple[float, float]]:
    """From {pattern: (low, high)}, or from texts 'PATTERN=LOW:HIGH'."""
    try:
        if not isinstance(bounds, Mapping):
            texts = (text.rpartition("=") for text in as_patterns(bounds))
            bounds = {pattern: ratios.split(":") for pattern, _, ratios in texts}  # type: ignore[misc]
        parsed = {pattern: (float(low), float(high)) for pattern, (low, high) in bounds.items()}
    except (TypeError, ValueError):
        parsed = None
    if parsed is None or not all(name and 0 <= low <= high <= 1 and high for name, (low, high) in parsed.items()):
        raise InputError("cannot read the bounds: give PATTERN=LOW:HIGH with 0 <= LOW <= HIGH <= 1, as in conv*=0.25:1")
    return parsed


def as_patterns(patterns: Iterable[str]) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def allowed_widths(
    groups: Sequence[Group],
    locked: Sequence[Group] = (),
    bounds: Bounds = (),
    exclude: Iterable[str] = (),
    round_to: int | None = None,
) -> list[np.ndarray]:
    """For each group, its rising choices. A later bound overrides an earlier one, and an exclusion both."""
    ranges = {group.name: (0.0, 1.0) for group in groups}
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
    return [_choices(group, *ranges[group.name], round_to) for group in groups]


def _matches(layers: Sequence[str], pattern: str) -> bool:
    """A pattern names a layer, or a module that holds one."""
    return any(fnmatchcase(name, p) for name in layers for p in (pattern, f"{pattern}.*"))


def _choices(group: Group, low: float, high: float, round_to: int | None) -> np.ndarray:
    least, most = max(math.ceil(low * group.width - 1e-9), 1), math.floor(high * group.width + 1e-9)
    rounded = math.lcm(round_to or default_step(group.width), group.step)
    steps = [rounded] if round_to else [rounded, group.step] if 4 * rounded <= group.width else [group.step]
    for step in steps:
        choices = [width for width in range(least, most + 1) if width % step == 0 or width == group.width]
        if choices:
            return np.array(choices)
    raise InputError(
        f"no width of {group.name} ({group.width} channels) lies in {low:g}:{high:g}"
        + (f" and is a multiple of {round_to}" if round_to else "")
        + ": widen its bounds"
    )
