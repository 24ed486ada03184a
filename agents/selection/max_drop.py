"""An accuracy floor: the budget that is expected to meet it, and the check on images that guided nothing."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import brentq, minimize_scalar
from torch import Tensor

from agents.selection.candidates import Final
from amc_env.base.copying import working_copy
from amc_env.base.folders import digest_tensors
from amc_env.data.batch import as_tuple
from amc_env.errors import InputError, NotPromisedWarning
from amc_env.problem.problem import Problem
from amc_env.surgery.folded import FoldedNetwork

CONFIDENCE = 0.9
Z = NormalDist().inv_cdf(CONFIDENCE)
# With fewer images than this over the drop, the allowance alone would use up most of the drop.
MIN_IMAGES_BY_DROP = 12
# A network that errs on fewer than this share of some images has most likely been trained on them.
SUSPICIOUS_ERROR = 0.015
PROBES = 5
PROBE_IMAGES = 512
# A budget is known well enough to within this share of the original's cost.
CLOSE_ENOUGH = 0.015
# After a failed check, so much of the cut is kept. At last it is the original, which needs no check.
RETREATS = (0.88, 0.75, 0.6, 0.4, 0.2, 0.0)


def upper_bound(lost: float, gained: float, images: int) -> float:
    """The most that the true drop may be, when of these images `lost` became wrong and `gained` right.

    It is the limit of Tango's (1998) score test for paired proportions, which holds for few changes too.
    """

    def statistic(drop: float) -> float:
        b = -lost - gained + (2 * images - lost + gained) * drop
        rate = (math.sqrt(max(b * b + 8 * images * gained * drop * (1 - drop), 0)) - b) / (4 * images)
        return (lost - gained - images * drop) / math.sqrt(max(images * (2 * rate + drop * (1 - drop)), 1e-18)) + Z

    return 1.0 if lost >= images else float(brentq(statistic, (lost - gained) / images, 1))


@dataclass(frozen=True)
class Check:
    """In points. The floor is met if `drop` and `allowance` together are within it."""

    drop: float
    allowance: float


class AccuracyFloor:
    """Construction says what cannot be promised. The cost is the MACs or, with sparse weights, the parameters."""

    def __init__(self, problem: Problem, points: float) -> None:
        if problem.evaluate is not None or problem.exam.samples.y is None or not len(problem.held_back):
            raise InputError("max_drop checks the accuracy on labelled images: give such, and no metric, or a budget")
        self._problem, self._points = problem, points
        self._cost = "params" if problem.analysis.pattern else "macs"
        whole, least = problem.analysis.costs[self._cost](np.array([problem.analysis.widths, problem.wall.min_levels]))
        self._least = (int(least) + 1) / int(whole)
        self._needed = math.ceil(100 * MIN_IMAGES_BY_DROP / points)
        self.caveats = self._caveats()
        self._checks: list[Check] = []
        self._budget = 1.0

    def warn(self) -> None:
        for caveat in self.caveats:
            warnings.warn(caveat, NotPromisedWarning, stacklevel=4)

    def find_budget(self, say: Callable[[str], None]) -> Problem:
        """Narrow in on the least share whose sensitivity widths are expected to pass the check."""
        say("Looking for the budget that meets the floor")
        chances, low, high, tried = self._chances(), self._least, 1.0, [(1.0, 0.0)]
        share = (low + high) / 2
        for _ in range(PROBES):
            drop, bound = self._expect(share, chances)
            say(f"With {share:.0%} of the {_LABELS[self._cost]}, about {drop:.2f} points would be lost")
            low, high = (low, share) if bound <= self._points else (share, high)
            tried.append((share, bound))
            shares, bounds = np.array(sorted(tried, key=lambda pair: pair[1])).T
            guess = float(np.interp(math.sqrt(self._points), np.sqrt(bounds), shares, right=(low + high) / 2))
            previous, share = share, min(max(guess, low), high)
            if abs(share - previous) < CLOSE_ENOUGH:
                break
        self._budget = share
        return self._at(share)

    def enforce(self, final: Final, say: Callable[[str], None]) -> dict[str, Any]:
        """Check the winner, and retreat until one passes. Returns the record for `best.json`."""
        problem, origin = self._problem, final.table[0].origin
        for kept in RETREATS:
            check = self._check(final)
            if check.drop + check.allowance <= self._points:
                break
            say(f"It loses {check.drop:.2f} points, and may lose {check.allowance:.2f} more: cutting less")
            final.disqualify()
            widths = self._at(1 - kept * (1 - self._budget)).sensitivity_widths if kept else problem.analysis.widths
            final.enter(problem.analysis.workable(widths), origin)
        else:
            check = self._check(final)
        return {
            "max_drop": self._points,
            "images": len(problem.held_back),
            "drop": check.drop,
            "allowance": check.allowance,
            "confidence": CONFIDENCE,
            "checks": len(self._checks),
            "promised": not self.caveats,
            "caveats": self.caveats,
        }

    def _at(self, share: float) -> Problem:
        return self._problem.at(f"{self._cost}={min(math.ceil(1000 * share) / 1000, 1)}")

    def _bound(self, lost: float, gained: float) -> float:
        """With too few images there is no allowance, and no promise."""
        images = len(self._problem.held_back)
        return 100 * (upper_bound(lost, gained, images) if images >= self._needed else (lost - gained) / images)

    def _check(self, final: Final) -> Check:
        problem, exam = self._problem, self._problem.held_back
        if final.table[0].widths == problem.analysis.widths:
            return Check(0.0, 0.0)
        answers = exam.answers(working_copy(final.winner, problem.device))[0]
        assert exam.samples.y is not None
        before, after = (scores.argmax(1).eq(exam.samples.y) for scores in (exam.reference[0], answers))
        lost, gained = int((before & ~after).sum()), int((after & ~before).sum())
        drop = 100 * (lost - gained) / len(exam)
        self._checks.append(Check(drop, self._bound(lost, gained) - drop))
        return self._checks[-1]

    def _chances(self) -> Tensor:
        """For each guiding image, the chance of each class: the original's scores at the temperature that fits best."""
        scores, labels = self._problem.exam.reference[0].double(), self._problem.exam.samples.y
        assert labels is not None
        if scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 1e-3:  # the network ends in a softmax
            scores = scores.clamp_min(1e-30).log()
        fit = minimize_scalar(lambda t: float(F.cross_entropy(scores * math.exp(t), labels)), bounds=(-5, 3))
        return (scores * math.exp(fit.x)).softmax(1)

    def _expect(self, share: float, chances: Tensor) -> tuple[float, float]:
        """The drop, and the bound that a check would give. Chances in place of labels make it far less noisy."""
        problem, exam = self._at(share), self._problem.exam
        recovered = problem.pruner.refit(problem.sensitivity_widths, images=PROBE_IMAGES)
        before, after = exam.reference[0].argmax(1), exam.answers(recovered.network.outputs)[0].argmax(1)
        lost, gained = (
            float((chances.gather(1, c[:, None])[:, 0] * (before != after)).mean()) for c in (before, after)
        )
        images = len(problem.held_back)
        return 100 * (lost - gained), max(self._bound(lost * images, gained * images), 0)

    def _caveats(self) -> list[str]:
        problem, caveats = self._problem, []
        if len(problem.held_back) < self._needed:
            caveats.append(
                f"{len(problem.held_back):,} held-back images are too few to promise a drop of {self._points:g}, which "
                f"takes {self._needed:,}: the floor is only aimed at; give more validation images, or a larger drop"
            )
        if reason := self._why_trained_on():
            caveats.append(
                f"the validation images look like the network's training images ({reason}), and new ones may lose "
                "more: give a validation split that it has never seen"
            )
        return caveats

    def _why_trained_on(self) -> str | None:
        problem, exam = self._problem, self._problem.held_back
        known, guiding, held = (
            {digest_tensors(parts) for parts in zip(*as_tuple(samples.x), strict=True)}
            for samples in (problem.calibration, problem.exam.samples, exam.samples)
        )
        held |= guiding
        if problem.has_validation_split and len(known & held) > 0.02 * min(len(known), len(held)):
            return f"{len(known & held)} of them are among the training images drawn"
        error = 1 - (exam.score().accuracy or 0)
        if error >= SUSPICIOUS_ERROR:
            return None
        if problem.has_validation_split and problem.calibration.y is not None:
            with torch.no_grad():
                answers = FoldedNetwork(problem.analysis.program)(problem.calibration.x).argmax(1).cpu()
            usual = float(answers.ne(problem.calibration.y).float().mean())
            if error > usual + 2 * math.sqrt(error / len(exam) + usual / len(answers)):  # an easy task, then
                return None
        return f"it gets {1 - error:.1%} of them right"


_LABELS = {"macs": "MACs", "params": "parameters"}
