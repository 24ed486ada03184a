"""`--max-drop`: find the smallest budget that keeps the accuracy, and verify the result on held-out samples."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import torch.nn.functional as F
from scipy.optimize import brentq, minimize_scalar
from torch import Tensor

from agents.selection.candidates import Candidates
from agents.selection.distilling import Distiller
from agents.selection.leakage import find_leakage
from amc_env.errors import InputError, NotPromisedWarning
from amc_env.evaluation.evaluator import Evaluator
from amc_env.problem.build_wall import Constraints
from amc_env.problem.problem import Problem, build_problem
from amc_env.problem.setup import Setup

CONFIDENCE = 0.9
Z = NormalDist().inv_cdf(CONFIDENCE)
# The confidence bound is used only if (held-out samples) * (allowed drop, as a fraction) is at least this: 1,200
# samples for 1 point. With fewer, the allowance for sampling error alone would be most of the allowed drop.
MIN_SAMPLES_TIMES_DROP = 12
# `find_budget` makes at most MAX_ESTIMATES refits, each on ESTIMATE_SAMPLES calibration samples. It stops early once
# the budget, as a share of the original's cost, changes by less than BUDGET_TOLERANCE.
MAX_ESTIMATES = 5
ESTIMATE_SAMPLES = 512
BUDGET_TOLERANCE = 0.015
# After a failed check, the next budget is 1 - factor * (1 - the searched budget), for each of these factors in turn.
# The last factor gives the unpruned network.
BACK_OFFS = (0.88, 0.75, 0.6, 0.4, 0.2, 0.0)


def upper_bound(lost: float, gained: float, samples: int) -> float:
    """The one-sided 90% upper confidence bound on the drop in accuracy, as a fraction.

    Of `samples`, pruning made `lost` wrong and `gained` right. The bound inverts Tango's (1998) score test for paired
    proportions, which stays valid when few predictions change.
    """

    def statistic(drop: float) -> float:
        b = -lost - gained + (2 * samples - lost + gained) * drop
        rate = (math.sqrt(max(b * b + 8 * samples * gained * drop * (1 - drop), 0)) - b) / (4 * samples)
        return (lost - gained - samples * drop) / math.sqrt(max(samples * (2 * rate + drop * (1 - drop)), 1e-18)) + Z

    return 1.0 if lost >= samples else float(brentq(statistic, (lost - gained) / samples, 1))


@dataclass(frozen=True)
class Check:
    """The measured `drop` and the `allowance` for sampling error, in points. Their sum must be within the limit."""

    drop: float
    allowance: float


class AccuracyFloor:
    """A limit of `points` on the drop in accuracy. `caveats` lists the reasons why it cannot be guaranteed."""

    def __init__(self, setup: Setup, points: float) -> None:
        if setup.user_metric is not None or not setup.splits.validation.classes or not len(setup.splits.held_out):
            raise InputError(
                "--max-drop needs labelled validation data and cannot be used with --metric: "
                "add labels, or use --budget"
            )
        self._setup, self._points, self._cost = setup, points, setup.settings.default_cost
        self._held_out, self._needed = setup.splits.held_out, math.ceil(100 * MIN_SAMPLES_TIMES_DROP / points)
        self.caveats = self._caveats()

    def warn(self) -> None:
        for caveat in self.caveats:
            warnings.warn(caveat, NotPromisedWarning, stacklevel=4)

    def find_budget(self, evaluator: Evaluator, say: Callable[[str], None]) -> float:
        """The smallest share of the cost at which the prior is expected to pass the check.

        Each step estimates the confidence bound on the drop at one share. The next share is where sqrt(bound),
        interpolated linearly between the shares tried, equals sqrt(allowed drop).
        """
        analysis, min_levels = self._setup.analysis, self._setup.constraints.wall.min_levels
        max_cost, min_cost = analysis.costs[self._cost](np.array([analysis.sizes, min_levels]))
        probabilities, low, high, tried = self._probabilities(), (int(min_cost) + 1) / int(max_cost), 1.0, [(1.0, 0.0)]
        share = (low + high) / 2
        for _ in range(MAX_ESTIMATES):
            drop, bound = self._estimate(self.problem_at(share, evaluator), probabilities)
            say(f"With {share:.0%} of the {_LABELS[self._cost]}, about {drop:.2f} points would be lost")
            low, high = (low, share) if bound <= self._points else (share, high)
            tried.append((share, bound))
            shares, bounds = np.array(sorted(tried, key=lambda pair: pair[1])).T
            guess = float(np.interp(math.sqrt(self._points), np.sqrt(bounds), shares, right=(low + high) / 2))
            previous, share = share, min(max(guess, low), high)
            if abs(share - previous) < BUDGET_TOLERANCE:
                break
        return share

    def problem_at(self, share: float, evaluator: Evaluator) -> Problem:
        setup, budget = self._setup, f"{self._cost}={min(math.ceil(1000 * share) / 1000, 1)}"
        return build_problem(setup, Constraints.of(setup.analysis, setup.settings, budget), evaluator)

    def enforce(
        self, problem: Problem, share: float, candidates: Candidates, distil: Distiller, say: Callable[[str], None]
    ) -> tuple[Candidates, dict[str, Any]]:
        """Check the best candidate, searched at the budget `share`. Returns the candidates and `Result.floor`.

        If the check fails, the searched plan is discarded. The prior is then recovered and checked at up to five
        larger budgets. If those fail too, the result is the unpruned network.
        """
        origin, checks = candidates.best.origin, 0
        for kept in (*BACK_OFFS, None):
            is_pruned = candidates.best.levels != problem.analysis.sizes
            check, checks = self._check(candidates) if is_pruned else Check(0.0, 0.0), checks + is_pruned
            if kept is None or check.drop + check.allowance <= self._points:
                break
            say(f"The plan loses {check.drop:.2f} points, and may lose {check.allowance:.2f} more: cutting less")
            levels = problem.analysis.sizes
            if kept:
                levels = self.problem_at(1 - kept * (1 - share), problem.evaluator).prior.levels
            larger = Candidates.refit(problem, problem.analysis.widen_failing(levels), origin)
            candidates = candidates.rejected().merge(distil(larger))
        return candidates, {
            "max_drop": self._points,
            "images": len(self._held_out),
            "drop": check.drop,
            "allowance": check.allowance,
            "confidence": CONFIDENCE,
            "checks": checks,
            "promised": not self.caveats,
            "caveats": self.caveats,
        }

    def _bound(self, lost: float, gained: float) -> float:
        """In points. With too few samples for a guarantee, it is the measured drop with no allowance."""
        samples = len(self._held_out)
        return 100 * (upper_bound(lost, gained, samples) if samples >= self._needed else (lost - gained) / samples)

    def _check(self, candidates: Candidates) -> Check:
        held_out = self._held_out
        pruned = held_out.predict(held_out.prepare(candidates.model, self._setup.device))[0]
        before, after = (scores.argmax(1).eq(held_out.samples.target) for scores in (held_out.reference[0], pruned))
        lost, gained = int((before & ~after).sum()), int((after & ~before).sum())
        drop = 100 * (lost - gained) / len(held_out)
        return Check(drop, self._bound(lost, gained) - drop)

    def _probabilities(self) -> Tensor:
        """The original's class probabilities for the validation samples, calibrated by temperature scaling."""
        validation = self._setup.splits.validation
        scores, labels = validation.reference[0].double(), validation.samples.target
        if scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 1e-3:  # the network ends in a softmax
            scores = scores.clamp_min(1e-30).log()
        fit = minimize_scalar(lambda t: float(F.cross_entropy(scores * math.exp(t), labels)), bounds=(-5, 3))
        return (scores * math.exp(fit.x)).softmax(1)

    def _estimate(self, problem: Problem, probabilities: Tensor) -> tuple[float, float]:
        """The prior's expected drop, and the bound that a check would give.

        drop = mean over the samples of P(the original's predicted class) - P(the pruned network's predicted class),
        where P is `probabilities`. This has far less variance than counting errors against the labels.
        """
        validation, samples = problem.splits.validation, len(self._held_out)
        recovered = problem.evaluator.recover(problem.plan(problem.prior.levels), ESTIMATE_SAMPLES)
        network = validation.runnable(recovered.network.outputs, lambda: recovered.as_module(self._setup.model))
        before, after = validation.reference[0].argmax(1), validation.predict(network)[0].argmax(1)
        lost, gained = (
            float((probabilities.gather(1, c[:, None])[:, 0] * (before != after)).mean()) for c in (before, after)
        )
        return 100 * (lost - gained), max(self._bound(lost * samples, gained * samples), 0)

    def _caveats(self) -> list[str]:
        caveats = []
        if len(self._held_out) < self._needed:
            caveats.append(
                f"{len(self._held_out):,} held-out samples are too few to check --max-drop {self._points:g} at "
                f"{CONFIDENCE:.0%} confidence ({self._needed:,} are needed): give more validation samples, or allow a "
                "larger drop"
            )
        if evidence := find_leakage(self._setup):
            caveats.append(
                f"the validation samples look like the network's training samples ({evidence}), so the drop on new "
                "samples may be larger: give a validation split that it has never seen"
            )
        return caveats


_LABELS = {"macs": "MACs", "params": "parameters"}
