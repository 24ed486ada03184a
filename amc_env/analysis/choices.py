"""The levels that each decision may take under the user's bounds, exclusions and rounding."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np

from amc_env.analysis.analyze import Analysis
from amc_env.analysis.decisions import Decision
from amc_env.base.versions import FIRST_ANALYSIS
from amc_env.constraints.bounds import as_patterns, parse_bounds
from amc_env.errors import InputError, suggest
from amc_env.graph.blocks import is_within
from amc_env.settings import WidthSettings


def choices_for(analysis: Analysis, settings: WidthSettings, is_timed: bool = False) -> list[np.ndarray]:
    """For each decision, its allowed levels in ascending order. `is_timed` is true under a latency budget."""
    ranges, protected = _match_patterns(analysis, settings)
    gates = {
        block.groups[0]
        for block in (() if settings.keep_blocks else analysis.blocks)
        if not any(ranges[name][0] for name in block.groups)
        and not any(is_within(layer, module) for layer in protected for module in block.modules)
    }
    choices = [
        np.array([0] * (decision.name in gates) + _within(decision, *ranges[decision.name], settings, is_timed))
        for decision in analysis.decisions
    ]
    # Some `forward`s break when a group, or each group of a GroupNorm, has a single channel. Remove that choice where
    # the dry run shows it.
    decisions, is_first = analysis.decisions, analysis.scope.version == FIRST_ANALYSIS
    rows = list(zip(decisions, choices, [1 if is_first else decision.step for decision in decisions], strict=True))
    failing = analysis.failing_groups([least if least in options else d.size for d, options, least in rows])
    return [
        options[options != least] if d.name in failing and options[-1] > least else options
        for d, options, least in rows
    ]


def _match_patterns(analysis: Analysis, settings: WidthSettings) -> tuple[dict[str, tuple[float, float]], list[str]]:
    """Each decision's range of preserve ratios, and the layers that a pattern keeps from being dropped with a block.

    A later bound overrides an earlier one, and an exclusion overrides both.
    """
    decisions = analysis.decisions + analysis.locked_decisions
    ranges = {decision.name: (0.0, 1.0) for decision in analysis.decisions}
    layers = {layer for decision in decisions for layer in decision.layers}
    is_protected: dict[str, bool] = {}
    excluded = [(pattern, (1.0, 1.0)) for pattern in as_patterns(settings.exclude)]
    for pattern, ratios in [*parse_bounds(settings.bounds).items(), *excluded]:
        matched = [d.name for d in decisions if _matches((d.name, *d.producers), pattern)]
        # A depthwise layer or a norm produces no group, so its name selects the group that passes through it.
        matched = matched or [d.name for d in decisions if _matches(d.layers, pattern)]
        if not matched:
            raise InputError(
                f"the pattern {pattern!r} matches no group{suggest(pattern, ranges)}: "
                "`amc inspect` or analyze() lists their names"
            )
        ranges |= dict.fromkeys(matched, ratios)
        is_protected |= {layer: ratios[0] > 0 for layer in layers if _matches([layer], pattern)}
    return ranges, [layer for layer, protected in is_protected.items() if protected]


def _matches(layers: Sequence[str], pattern: str) -> bool:
    """Whether the shell wildcard `pattern` names one of `layers`, or a module that holds one."""
    return any(fnmatchcase(name, p) for name in layers for p in (pattern, f"{pattern}.*"))


def _within(decision: Decision, low: float, high: float, settings: WidthSettings, is_timed: bool) -> list[int]:
    allowed = range(max(math.ceil(low * decision.size - 1e-9), 1), math.floor(high * decision.size + 1e-9) + 1)
    if choices := decision.choices(allowed, settings.round_to, is_timed):
        return choices
    rounding = f" and is a multiple of {settings.round_to}" if settings.round_to else ""
    raise InputError(
        f"no {decision.kind} of {decision.name} (1 to {decision.size}) has a preserve ratio in {low:g}:{high:g}"
        f"{rounding}: widen its bounds"
    )
