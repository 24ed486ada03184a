"""A latency budget: the wall that the cost model gives it, and the measurement that has the last word."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from amc_env.analysis.analyze import Analysis
from amc_env.constraints.budget import Budget
from amc_env.errors import InputError
from amc_env.latency.model import ANCHORS, LatencyModel
from amc_env.latency.profiler import FIRST_TIMER_CALLS, Profiler, UserTimerProfiler, describe_conditions
from amc_env.latency.timing import Timing
from amc_env.wall import Limit, Wall

# The search aims this far under the budget. If its finalists still measure over, it aims lower by the next margins.
FIRST_MARGIN = 0.02
LATER_MARGINS = (0.02, 0.05, 0.15)


def describe_timing(profiler: Profiler, budget: Budget, finalists: int) -> str | None:
    """How the latency will be measured, to be said beforehand."""
    conditions, is_budgeted = profiler.conditions, budget.latency is not None
    if not isinstance(profiler, UserTimerProfiler):
        return describe_conditions(conditions) if is_budgeted else None
    if not is_budgeted:
        return "your timer is called 2 times"
    first = FIRST_TIMER_CALLS + len(ANCHORS) + 1
    return (
        f"your timer is called at most {first + 2 * (finalists + len(LATER_MARGINS) + 1)} times: {first} for the cost "
        "model unless it is remembered, and 2 for each finalist and each tightening"
    )


class LatencyConstraint:
    """Building it measures whatever is not remembered. `counted` is the wall of the other budgets, if any.

    `fastest` has the widths that measured fastest among those that meet the other budgets.
    """

    def __init__(self, analysis: Analysis, counted: Wall, budget: Budget, profiler: Profiler) -> None:
        self.profiler, self._budget, self._gates = profiler, budget, analysis.gates
        self.model = model = LatencyModel(analysis, counted.choices, profiler)
        if isinstance(budget.latency, str) and not model.cache.added:
            model.refresh()
        allowed = budget.latency_share(model.original_ms)
        self._others = counted.limits if len(budget.given()) > 1 else []
        self._choices = model.undominated(counted.choices)
        self._least = np.array([options[0] for options in self._choices])
        # A width that is no faster than a wider one may still help another budget.
        if self._others and (model(counted.min_levels) <= allowed or not counted.fits(self._least)):
            self._choices, self._least = counted.choices, counted.min_levels
        plans = [counted.apply_gates(self._least).tolist(), *model.anchors]
        self.fastest = min((plan for plan in plans if counted.fits(np.array(plan))), key=model.measure)
        fastest = Timing(model.measure(self.fastest), model.original_ms, 0.0)
        if allowed < 1 and not self.is_met(fastest):
            raise self.out_of_reach(fastest)
        self.wall = self._wall(allowed * (1 - FIRST_MARGIN) if allowed < 1 else max(allowed, model(model.anchors[0])))

    def is_met(self, timing: Timing) -> bool:
        return timing.share <= self._budget.latency_share(timing.reference_ms)

    def tightened(self, widths: Sequence[int], timing: Timing, margin: float) -> Wall:
        """The wall for a model that erred at `widths` as `timing` shows."""
        allowed = self._budget.latency_share(timing.reference_ms)
        return self._wall(self.model(widths) * allowed / timing.share * (1 - margin))

    def out_of_reach(self, fastest: Timing) -> InputError:
        share, ms = math.ceil(100 * fastest.share) / 100, fastest.ms
        return InputError(
            f"the budget latency={self._budget.latency} is out of reach: the least reachable is latency={share:g} "
            f"({ms:.3g} ms of {fastest.reference_ms:.3g}); raise the budget, or loosen the bounds and rounding"
        )

    def _wall(self, share: float) -> Wall:
        limit = Limit(self.model, share, 1.0, is_estimate=True)
        # Sums in another order differ in their last digits, and the least plan must fit in any.
        least = float(self.model(self._least)) * (1 + 1e-9)
        return Wall(self._choices, [*self._others, replace(limit, maximum=max(share, least))], self._gates)
