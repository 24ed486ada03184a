"""`Problem`: what all episodes at one budget share, and the slow steps that build it from a `Setup`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from amc_env.analysis.analyze import Analysis
from amc_env.base.pool import SERIAL, Pool
from amc_env.evaluation.evaluator import Evaluator
from amc_env.evaluation.language import LanguageModel
from amc_env.evaluation.splits import Split, Splits
from amc_env.prior.allocation import uniform_levels
from amc_env.prior.block_search import Prior, search_blocks
from amc_env.prior.sensitivity import Probe, measure_sensitivities
from amc_env.prior.stock_plans import StockWall, best_stock_plan
from amc_env.problem.build_wall import Constraints
from amc_env.problem.outcomes import Outcomes
from amc_env.problem.setup import Setup
from amc_env.recovery.pruner import Pruner
from amc_env.surgery.plan import Plan
from amc_env.wall import Wall

# Under a latency budget, the prior is timed and allocated again at most this many times.
LATENCY_CORRECTIONS = 2


@dataclass(frozen=True)
class Problem:
    """Choose a level for each of `analysis.decisions`, within the `constraints`, to maximise the objective."""

    analysis: Analysis
    splits: Splits
    constraints: Constraints
    prior: Prior
    evaluator: Evaluator
    outcomes: Outcomes

    @classmethod
    def of(cls, setup: Setup, constraints: Constraints, prior: Prior, evaluator: Evaluator) -> Self:
        latency = constraints.latency.model if constraints.latency else None
        outcomes = Outcomes(evaluator.pruner.space, setup.reward, latency)
        return cls(setup.analysis, setup.splits, constraints, prior, evaluator, outcomes)

    def plan(self, levels: Sequence[int]) -> Plan:
        return self.evaluator.pruner.plan(levels)

    def evaluate(self, rows: Sequence[Sequence[int]], split: Split, samples: int | None = None) -> list[dict[str, Any]]:
        """The `Outcomes` of these levels on `split`, after the proxy refit. `samples` sets the objective's scale."""
        scores, samples = self.evaluator.map(list(map(self.plan, rows)), split), samples or len(self.splits[split])
        return [self.outcomes(levels, score, samples) for levels, score in zip(rows, scores, strict=True)]


def build_evaluator(setup: Setup, pool: Pool = SERIAL) -> Evaluator:
    """Calibrate, and rank every decision. One evaluator serves every budget."""
    pruner = Pruner(setup.analysis, setup.calibration, setup.settings.criterion, setup.defaults.proxy_samples, pool)
    return Evaluator(setup.model, pruner, setup.splits, pool, refits=setup.settings.recovery != "none")


def build_problem(setup: Setup, constraints: Constraints, evaluator: Evaluator) -> Problem:
    """Measure the prior under `constraints`. Probes that another budget has made come from the evaluator's cache."""

    def probe(split: Split, rows: Sequence[Sequence[int]]) -> list[float]:
        plans = [evaluator.pruner.plan(levels) for levels in rows]
        is_rough = split == "probe" and _has_rough_probes(setup, constraints, evaluator.pruner)
        return [score.divergence for score in evaluator.map(plans, split, is_rough)]

    wall = constraints.wall
    if setup.settings.prior == "none":  # a plan that must be cut further still needs curves, and these need no probe
        prior = Prior(uniform_levels(wall, setup.analysis.sizes), evaluator.pruner.errors, is_measured=False)
        return Problem.of(setup, constraints, prior, evaluator)
    sensitivities = measure_sensitivities(setup.analysis, wall, evaluator.pruner.errors, partial(probe, "probe"))
    allocate = partial(_allocate, sensitivities=sensitivities, probe=partial(probe, "block_probe"))
    final_wall, prior = allocate(wall)
    for _ in range(LATENCY_CORRECTIONS):
        if not constraints.latency or not constraints.latency.correct_(prior.levels):
            break
        final_wall, prior = allocate(wall.with_limits_of(constraints.latency.wall))
    return Problem.of(setup, replace(constraints, wall=final_wall), prior, evaluator)


def _allocate(wall: Wall, sensitivities: list[np.ndarray], probe: Probe) -> tuple[Wall, Prior]:
    """The prior, and the wall for the episodes. Only `--stock-config` makes that differ from `wall`."""
    if not isinstance(wall, StockWall):
        return wall, search_blocks(wall, sensitivities, probe)
    narrowed, levels = best_stock_plan(wall, sensitivities, probe)
    return narrowed, Prior(levels, sensitivities)


def _has_rough_probes(setup: Setup, constraints: Constraints, pruner: Pruner) -> bool:
    """A language model's proxy refit costs several times a probe's scoring, and hardly changes one cut's divergence.

    It is still needed for sparse weights, for dropped blocks, and for a layer that has no X'X.
    """
    if not isinstance(setup.splits.probe.task, LanguageModel) or setup.settings.pattern or constraints.latency:
        return False
    affected = (layer for decision in setup.analysis.decisions for layer in decision.affected_layers(pruner.program))
    return all(layer.name in pruner.calibration.inputs for layer in affected)


def prepare_problem(setup: Setup) -> Problem:
    """All the slow steps in order, for the setup's own budget."""
    constraints = setup.constraints.with_latency(setup.analysis, setup.profiler)
    return build_problem(setup, constraints, build_evaluator(setup))
