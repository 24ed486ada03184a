"""Checking a user's preserve ratios and converting them to levels."""

import contextlib
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, TypeVar

from amc_env.analysis.analyze import Analysis
from amc_env.base.versions import FIRST_ANALYSIS, NEWEST_ANALYSIS
from amc_env.errors import InputError, suggest

Found = TypeVar("Found")


class MayBeOlder(InputError):
    """The list drops a sublayer and names no heads. If an older version reads it, that ratio drops a whole layer."""

    def __init__(self, levels: list[int]) -> None:
        super().__init__("the action list drops a sublayer and names no heads: give the heads a ratio too")
        self.levels = levels


def in_newest_version(attempt: Callable[[int], tuple[Found, Callable[[], list[int]]]]) -> tuple[Found, list[int]]:
    """Read an action list with the newest version of the analysis whose groups it fits.

    `attempt(version)` analyses the network, and returns its result and a function that reads the list's levels. If the
    list fits no version, the newest one's error is raised.
    """
    found, levels = attempt(NEWEST_ANALYSIS)
    try:
        return found, levels()
    except InputError as error:
        for version in reversed(range(FIRST_ANALYSIS, NEWEST_ANALYSIS)):
            with contextlib.suppress(InputError):
                older, levels = attempt(version)
                return older, levels()
        if isinstance(error, MayBeOlder):
            return found, error.levels
        raise


def levels_for(analysis: Analysis, keep: Any) -> list[int]:
    """Each decision's level for `keep`: one preserve ratio for all, an action list, or ratios by name.

    A ratio is rounded to the nearest multiple of the decision's step. Only a dropped block gets level 0.
    """
    names = [decision.name for decision in analysis.decisions]
    keep = keep.tolist() if hasattr(keep, "tolist") else keep
    if isinstance(keep, Mapping):
        ratios = _ratios_by_name(analysis, keep)
    else:
        ratios = list(keep) if isinstance(keep, list | tuple) else [keep] * len(names)
    if len(ratios) != len(names):
        raise InputError(
            f"the action list has {len(ratios)} ratios but the network has {len(names)} groups: "
            "give one for each, or name them; `amc inspect` or analyze() lists them"
        )
    in_blocks = {name for block in analysis.blocks for name in block.groups}
    for name, ratio, gate in zip(names, ratios, analysis.gates, strict=True):
        if not isinstance(ratio, Real) or not 0 <= float(ratio) <= 1 or (ratio == 0 and name not in in_blocks):
            raise InputError(
                f"the preserve ratio of {name} is {ratio!r}: give the share to keep, above 0 and at most 1"
            )
        if ratio == 0 and ratios[gate] != 0:
            raise InputError(f"the preserve ratio of {name} is 0: to drop its block, give 0 for {names[gate]}")
    levels = [
        decision.step * max(int(ratio * decision.size / decision.step + 0.5), 1) * (ratios[gate] != 0)
        for ratio, decision, gate in zip(ratios, analysis.decisions, analysis.gates, strict=True)
    ]
    heads = {group.name for group in analysis.groups if group.has_heads}
    drops_sublayer = any(block.is_sublayer for block in analysis.dropped(levels))
    if isinstance(keep, Mapping) and drops_sublayer and heads and heads.isdisjoint(keep):
        raise MayBeOlder(levels)
    return levels


def _ratios_by_name(analysis: Analysis, keep: Mapping[str, Any]) -> list[Any]:
    names = [decision.name for decision in analysis.decisions]
    locks = {decision.name: decision.lock for decision in analysis.locked_decisions}
    for name, ratio in keep.items():
        if name in locks and ratio != 1:
            raise InputError(f"{name} is locked ({locks[name]}): leave it out of the action list")
        if name not in locks and name not in names:
            raise InputError(
                f"the network has no group {name!r}{suggest(str(name), names)}: check that the action list "
                "is for this model; `amc inspect` or analyze() lists its groups"
            )
    return [keep.get(name, 1.0) for name in names]
