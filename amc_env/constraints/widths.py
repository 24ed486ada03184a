"""Rounding: the widths to which a group of channels may be cut."""

import math

import numpy as np

# Kernels are fastest at multiples of 8. A narrow group takes finer steps, so that it still has `MIN_CHOICES` widths.
MAX_STEP = 8
MIN_CHOICES = 16
# Under a latency budget every width has to be timed, and finer steps seldom run faster.
MAX_TIMED_STEP = 16
MIN_TIMED_CHOICES = 8


def default_step(width: int, is_timed: bool = False) -> int:
    step, choices = (MAX_TIMED_STEP, MIN_TIMED_CHOICES) if is_timed else (MAX_STEP, MIN_CHOICES)
    while step > 1 and width < step * choices:
        step //= 2
    return step


def rounded_widths(allowed: range, full: int, unit: int, round_to: int | None, is_timed: bool) -> list[int]:
    """The `allowed` widths that are multiples of the step, or are the `full` width.

    The step is a multiple of `unit`, which the network's structure requires. If `round_to` is not given, the default
    step is dropped where it would leave fewer than four widths in the group, or none in `allowed`.
    """
    rounded = math.lcm(round_to or default_step(full, is_timed), unit)
    steps = [rounded] if round_to else [rounded, unit] if 4 * rounded <= full else [unit]
    for step in steps:
        if widths := [width for width in allowed if width % step == 0 or width == full]:
            return widths
    return []


def nearest(options: np.ndarray, wanted: float) -> int:
    """The option nearest to `wanted`. A tie goes to the larger."""
    return int(options[::-1][np.abs(options[::-1] - wanted).argmin()])
