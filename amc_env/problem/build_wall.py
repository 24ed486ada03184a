"""From a budget and the allowed widths to a wall, or to the reason why there is none."""

import math
from collections.abc import Sequence

import numpy as np

from amc_env.analysis.analyze import Analysis
from amc_env.constraints.budget import Budget
from amc_env.constraints.widths import allowed_widths
from amc_env.errors import InputError
from amc_env.settings import WidthSettings
from amc_env.wall import Limit, Wall


def choices_for(analysis: Analysis, settings: WidthSettings, is_timed: bool = False) -> list[np.ndarray]:
    """The widths that the settings allow, less a single channel where `forward` cannot do with one."""
    step = 1 if analysis.pattern else settings.round_to
    rules = settings.bounds, settings.exclude, step, () if settings.keep_blocks else analysis.blocks
    choices = allowed_widths(analysis.groups, analysis.locked, *rules, is_timed)
    singles = [1 if 1 in options else group.width for group, options in zip(analysis.groups, choices, strict=True)]
    failing = analysis.failing(singles)
    return [
        options[options != 1] if group.name in failing and options[-1] > 1 else options
        for group, options in zip(analysis.groups, choices, strict=True)
    ]


def least_reachable(analysis: Analysis, choices: Sequence[np.ndarray], cost: str) -> str:
    """The least budget that can be met, as `--budget` takes it, and its count."""
    least = int(analysis.costs[cost]([options[0] for options in choices]))
    share = math.ceil(1000 * least / max(getattr(analysis, cost), 1)) / 1000
    return f"{cost}={share:g} ({least:,})"


def build_wall(analysis: Analysis, choices: Sequence[np.ndarray], budget: Budget) -> Wall:
    """For the limits on counts. With none, the MACs may all remain."""
    if not analysis.groups:
        why = f" ({analysis.locked[0].name}: {analysis.locked[0].lock})" if analysis.locked else ""
        raise InputError(f"nothing in this network can be cut{why}: print analyze(model, example) for each reason")
    original = {"macs": analysis.macs, "params": analysis.params}
    limits = []
    for cost, most in (budget.limits(original) or {"macs": analysis.macs}).items():
        if analysis.costs[cost]([options[0] for options in choices]) > most:
            raise InputError(
                f"the budget of {most:,} {cost} is out of reach: the least reachable is "
                f"{least_reachable(analysis, choices, cost)}; raise the budget, or loosen the bounds and rounding"
            )
        limits.append(Limit(analysis.costs[cost], most, original[cost]))
    return Wall(choices, limits, analysis.gates)
