"""From a budget to the `Constraints` that enforce it, or to the reason why it cannot be met."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from amc_env.analysis.analyze import Analysis
from amc_env.analysis.choices import choices_for
from amc_env.analysis.stock_analysis import StockAnalysis
from amc_env.constraints.budget import Budget, BudgetLike
from amc_env.errors import InputError
from amc_env.latency.constraint import LatencyConstraint
from amc_env.latency.profiler import Profiler
from amc_env.prior.stock_plans import StockWall
from amc_env.settings import ProblemSettings
from amc_env.wall import Limit, Wall


@dataclass(frozen=True)
class Constraints:
    """A `budget` and its `wall`. The wall covers a latency limit only after `with_latency` has measured it."""

    budget: Budget
    wall: Wall
    latency: LatencyConstraint | None = None

    @classmethod
    def of(cls, analysis: Analysis, settings: ProblemSettings, budget: BudgetLike) -> Self:
        """The limits on MACs and parameters. This is quick, and raises InputError if they cannot be met."""
        parsed = settings.read_budget(budget)
        choices = choices_for(analysis, settings, is_timed=parsed.latency is not None)
        choices = analysis.restrict(choices) if isinstance(analysis, StockAnalysis) else choices
        return cls(parsed, build_wall(analysis, choices, parsed))

    def with_latency(self, analysis: Analysis, profiler: Profiler) -> Self:
        """Add the budget's latency limit, if it has one. This can take minutes, to time layers and networks."""
        if self.budget.latency is None:
            return self
        latency = LatencyConstraint(analysis, self.wall, self.budget, profiler)
        return type(self)(self.budget, self.wall.with_limits_of(latency.wall), latency)


def build_wall(analysis: Analysis, choices: Sequence[np.ndarray], budget: Budget) -> Wall:
    """The wall for the budget's limits on MACs and parameters. If it has neither, the limit is the original's MACs."""
    if not analysis.decisions:
        why = f" ({analysis.locked[0].name}: {analysis.locked[0].lock})" if analysis.locked else ""
        raise InputError(f"nothing in this network can be cut{why}: print analyze(model, example) for each reason")
    original = {"macs": analysis.macs, "params": analysis.params}
    limits = []
    for cost, maximum in (budget.limits(original) or {"macs": analysis.macs}).items():
        if analysis.costs[cost]([options[0] for options in choices]) > maximum:
            parts = f" (only these parts are pruned: {analysis.describe_parts()})" if analysis.scope.reason else ""
            parts = " with --stock-config" if isinstance(analysis, StockAnalysis) else parts
            raise InputError(
                f"the budget of {maximum:,} {cost} is out of reach{parts}: the smallest reachable is "
                f"{min_reachable(analysis, choices, cost)}; raise the budget, or loosen the bounds and rounding"
            )
        limits.append(Limit(analysis.costs[cost], maximum, original[cost], cost))
    if isinstance(analysis, StockAnalysis):
        return StockWall(choices, limits, analysis.gates, [tie.members for tie in analysis.ties])
    return Wall(choices, limits, analysis.gates)


def min_reachable(analysis: Analysis, choices: Sequence[np.ndarray], cost: str) -> str:
    """The smallest budget that can be met, in the form that `--budget` takes, followed by its count."""
    least = int(analysis.costs[cost]([options[0] for options in choices]))
    share = math.ceil(1000 * least / max(getattr(analysis, cost), 1)) / 1000
    return f"{cost}={share:g} ({least:,})"
