"""A network, its data and its budget: everything that episodes share."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import nn

from amc_env.analysis.analyze import analyze
from amc_env.analysis.decisions import by_layer
from amc_env.base.copying import check_module, check_runs_on, copy_module
from amc_env.base.devices import CPU, find_device
from amc_env.base.folders import digest_samples
from amc_env.constraints.budget import BudgetLike
from amc_env.data.samples import Data, check_shapes, draw_split
from amc_env.errors import InputError
from amc_env.evaluation.evaluator import Metric, Scorer, measure, score_recovered
from amc_env.evaluation.metrics import Exam, Score, reward_of, warn_if_classes_are_missing, warn_if_near_chance
from amc_env.latency.constraint import LatencyConstraint
from amc_env.latency.profiler import Profiler, Timer, UserTimerProfiler
from amc_env.prior.allocation import uniform_widths
from amc_env.prior.sensitivity import measure_harm, settle_blocks
from amc_env.problem.build_wall import build_wall, choices_for
from amc_env.problem.defaults import Defaults
from amc_env.recovery.pruner import Pruner
from amc_env.recovery.recovered import Recovered
from amc_env.settings import ProblemSettings
from amc_env.sparsity.record import record_of
from amc_env.surgery.folded import FoldedNetwork
from amc_env.wall import Wall

# On this many images, a point of accuracy counts as much as 0.01 of divergence.
EVEN_IMAGES = 2500


class Problem:
    """Construction makes every check of the input. The slow preparation waits until it is first needed.

    `held_back` has the validation samples that nothing may be guided by, and `scores` those of the plans played.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        settings: ProblemSettings,
        validation: Data | None = None,
        evaluate: Metric | None = None,
        timer: Timer | None = None,
    ) -> None:
        check_module(model)
        if settings.pattern and record_of(model):
            raise InputError("the network has sparse weights already: search its original, at the smaller budget")
        self.model, self.settings, self.evaluate = model, settings, evaluate
        self.device, self.has_validation_split = find_device(settings.device), validation is not None
        counts = settings.calibration_images, settings.validation_images
        self.calibration, samples = draw_split(data, validation, *counts, settings.seed, settings.is_balanced)
        self.data_digest = digest_samples(self.calibration, samples)
        analysis = by_layer(analyze(model, self.calibration.x), settings.pattern)
        self.analysis = analysis = replace(analysis, program=analysis.program.on(self.device))
        analysis.require_dynamic_batch()
        self._set_budget(settings.budget)
        timed = model, self.calibration.x, settings
        self.profiler = Profiler(*timed, self.device) if timer is None else UserTimerProfiler(*timed, timer)

        check_shapes(samples, self.calibration, "validation")
        if self.device != CPU:
            check_runs_on(self.device, model, self.calibration.x)
        original, needs_accuracy = FoldedNetwork(analysis.program), evaluate is None and settings.reward != "divergence"
        whole = Exam.set_by(original.outputs, samples, analysis.program.chunk, needs_accuracy).on(self.device)
        images = settings.guiding(len(whole))
        self.exam, self.held_back = whole[:images], whole[images:]
        if needs_accuracy:
            warn_if_classes_are_missing(self.exam)
        if evaluate is None:
            warn_if_near_chance(self.exam)
        self.original_metric = None if evaluate is None else measure(evaluate, copy_module(model))
        if settings.reward == "flops" and not 0 <= (self.original_metric or 0) <= 1:
            raise InputError(
                f"the flops reward takes 1 minus the metric for an error, and it is {self.original_metric:.4g}: "
                "scale it to [0, 1], or use the default reward"
            )
        self.effort = Defaults.for_network(analysis.macs, len(analysis.groups))
        seen = max(min(settings.episode_images or min(self.effort.episode_images, images // 2), images), 1)
        self.episode_exam = self.exam[:seen]
        self.final_exam = self.exam[seen:] if images > seen else self.exam
        self.scores: dict[tuple[int, ...], Score] = {}
        self._shared: dict[str, Any] = {}

    def _set_budget(self, budget: BudgetLike) -> None:
        self.budget = self.settings.read_budget(budget)
        choices = choices_for(self.analysis, self.settings, is_timed=self.budget.latency is not None)
        self._counted_wall = build_wall(self.analysis, choices, self.budget)

    def at(self, budget: BudgetLike) -> "Problem":
        """The same problem under another budget. The two share their preparation and their scores."""
        other = copy.copy(self)
        for name in ("latency", "_sensitivity", "uniform_widths"):
            vars(other).pop(name, None)
        other._set_budget(budget)
        return other

    @cached_property
    def latency(self) -> LatencyConstraint | None:
        if self.budget.latency is None:
            return None
        return LatencyConstraint(self.analysis, self._counted_wall, self.budget, self.profiler)

    @property
    def wall(self) -> Wall:
        return self.latency.wall if self.latency else self._counted_wall

    @property
    def pruner(self) -> Pruner:
        if "pruner" not in self._shared:
            criterion, matching = self.settings.criterion, self.effort.matching_images
            self._shared["pruner"] = Pruner(self.analysis, self.calibration.x, criterion, matching)
        return self._shared["pruner"]

    @property
    def scorer(self) -> Scorer:
        own = self.evaluate and (self.evaluate, self.model)
        return Scorer(self.pruner.quick_recovery, self.episode_exam, own)

    @cached_property
    def _sensitivity(self) -> tuple[list[np.ndarray], list[int]]:
        wall, images = self.wall, self.effort.probe_images

        def probe(widths: Sequence[int], exam: Exam) -> float:
            return exam.score(self.pruner.quick(widths).network.outputs).divergence

        measured = {} if wall.is_measured else self._shared  # a latency budget has choices and trials of its own
        if "harm" not in measured:
            measured["harm"] = measure_harm(
                self.analysis, wall, self.pruner.losses, partial(probe, exam=self.exam[:images])
            )
        sensitivity = [curve.copy() for curve in measured["harm"]]
        return sensitivity, settle_blocks(wall, sensitivity, partial(probe, exam=self.exam[: 2 * images]))

    @property
    def sensitivity(self) -> list[np.ndarray]:
        return self._sensitivity[0]

    @property
    def sensitivity_widths(self) -> list[int]:
        return self._sensitivity[1]

    @cached_property
    def uniform_widths(self) -> list[int]:
        return uniform_widths(self.wall, self.analysis.widths)

    def ratios(self, widths: Sequence[int]) -> list[float]:
        return [width / group.width for width, group in zip(widths, self.analysis.groups, strict=False)]

    def outcome(self, widths: Sequence[int]) -> tuple[float, dict[str, Any]]:
        """An episode's reward and its last `info`, from the quick recovery."""
        key = tuple(widths)
        if key not in self.scores:
            self.scores[key] = self.scorer(self.pruner.plan(widths))
        score, macs = self.scores[key], int(self.analysis.costs["macs"](widths))
        return reward_of(self.settings.reward, score, macs), {
            "action_list": self.ratios(widths),
            "widths": list(widths),
            "accuracy": score.accuracy,
            "divergence": score.divergence,
            "macs": macs,
            "params": int(self.analysis.costs["params"](widths)),
            "pruning_ratio": 1 - macs / self.analysis.macs,
        } | ({"latency": round(float(self.latency.model(widths)), 6)} if self.latency else {})

    def objective(self, score: Score, macs: int, images: int) -> float:
        """The reward, steadied. Accuracy on a few images is mostly luck, so the fewer, the more divergence counts."""
        if self.evaluate is None and score.accuracy is not None:
            score = Score(score.accuracy - score.divergence * EVEN_IMAGES / images, score.divergence)
        return reward_of(self.settings.reward, score, macs)

    def score(self, recovered: Recovered, exam: Exam) -> Score:
        return score_recovered(recovered, exam, self.evaluate and (self.evaluate, self.model))
