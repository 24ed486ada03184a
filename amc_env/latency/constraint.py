"""A latency budget. The wall enforces the predicted latency, and a measurement decides whether a candidate meets it."""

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

# The wall's limit is this share below the budget. If every candidate still measures over the budget, the limit is
# tightened with each of the later margins in turn.
FIRST_MARGIN = 0.02
LATER_MARGINS = (0.02, 0.05, 0.15)
# The model is rescaled if the prior measures this share slower than predicted, or that share faster.
MAX_SLOWER, MAX_FASTER = FIRST_MARGIN / 2, 0.05


def describe_timing(profiler: Profiler, budget: Budget, candidates: int) -> str | None:
    """A line that tells the user beforehand how latency will be measured, or how often their timer will be called."""
    conditions, is_budgeted = profiler.conditions, budget.latency is not None
    if not isinstance(profiler, UserTimerProfiler):
        return describe_conditions(conditions) if is_budgeted else None
    if not is_budgeted:
        return "your timer is called 2 times"
    model_calls = FIRST_TIMER_CALLS + len(ANCHORS) + 1
    total = model_calls + 2 * (candidates + len(LATER_MARGINS) + 1)
    return (
        f"your timer is called at most {total} times: {model_calls} for the latency model unless it is cached, "
        "and 2 (the original and the pruned network) for each plan that is checked against the budget"
    )


class LatencyConstraint:
    """`wall` has the limits of `exact_wall`, on MACs and parameters, and a limit on the predicted latency.

    The constructor fits the latency model, timing whatever is not cached. Of the smallest plan and the model's
    `ANCHORS`, those that fit `exact_wall` are compared, and `fastest` has the levels of the one that measured fastest.
    If even that plan misses the budget, the constructor raises InputError.
    """

    def __init__(self, analysis: Analysis, exact_wall: Wall, budget: Budget, profiler: Profiler) -> None:
        self.profiler, self._budget, self._gates = profiler, budget, analysis.gates
        self.model = model = LatencyModel(analysis, exact_wall.choices, profiler)
        if isinstance(budget.latency, str) and not model.cache.added:
            model.refresh()
        allowed = budget.latency_share(model.original_ms)
        self._other_limits = exact_wall.limits if len(budget.given()) > 1 else []
        self._choices = model.undominated(exact_wall.choices)
        self._min_levels = np.array([options[0] for options in self._choices])
        # A choice that saves no time may still be needed to meet a limit on MACs or parameters.
        if self._other_limits and (model(exact_wall.min_levels) <= allowed or not exact_wall.fits(self._min_levels)):
            self._choices, self._min_levels = exact_wall.choices, exact_wall.min_levels
        plans = [exact_wall.apply_gates(self._min_levels).tolist(), *model.anchors]
        self.fastest = min((plan for plan in plans if exact_wall.fits(np.array(plan))), key=model.measure)
        fastest = Timing(model.measure(self.fastest), model.original_ms, 0.0)
        if allowed < 1 and not self.is_met(fastest):
            raise self.out_of_reach(fastest)
        self.wall = self._wall(allowed * (1 - FIRST_MARGIN) if allowed < 1 else max(allowed, model(model.anchors[0])))

    def correct_(self, levels: Sequence[int]) -> bool:
        """Time the plan `levels`, and rescale the model and `wall` if it was mispredicted. Returns whether it was.

        An allocation seeks out the plans that the model underestimates. The user's timer is too slow for this check.
        """
        allowed = self._budget.latency_share(self.model.original_ms)
        if allowed >= 1 or isinstance(self.profiler, UserTimerProfiler):
            return False
        if -MAX_FASTER <= self.model.measure(levels) / self.model(levels) - 1 <= MAX_SLOWER:
            return False
        self.model.rescale_(levels)
        self.wall = self._wall(allowed * (1 - FIRST_MARGIN))
        return True

    def is_met(self, timing: Timing) -> bool:
        return timing.share <= self._budget.latency_share(timing.reference_ms)

    def tightened(self, levels: Sequence[int], timing: Timing, margin: float) -> Wall:
        """A tighter wall, for when the plan `levels` was measured at `timing` and missed the budget.

        The limit is rescaled by the model's error at that plan: budget * (predicted / measured) * (1 - margin).
        """
        allowed = self._budget.latency_share(timing.reference_ms)
        return self._wall(self.model(levels) * allowed / timing.share * (1 - margin))

    def out_of_reach(self, fastest: Timing) -> InputError:
        share, ms = math.ceil(100 * fastest.share) / 100, fastest.ms
        return InputError(
            f"the budget latency={self._budget.latency} is out of reach: the smallest reachable is latency={share:g} "
            f"({ms:.3g} ms of {fastest.reference_ms:.3g}); raise the budget, or loosen the bounds and rounding"
        )

    def _wall(self, share: float) -> Wall:
        limit = Limit(self.model, share, 1.0, "latency")
        # The limit is never below the smallest plan's predicted latency. The factor allows for floating-point error.
        floor = float(self.model(self._min_levels)) * (1 + 1e-9)
        return Wall(self._choices, [*self._other_limits, replace(limit, maximum=max(share, floor))], self._gates)
