"""`Problem`: what all episodes at one budget share, and the slow steps that build it from a `Setup`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from amc_env.analysis.analyze import Analysis
from amc_env.evaluation.evaluator import Evaluator, Pool
from amc_env.evaluation.splits import Split, Splits
from amc_env.prior.block_search import Prior, search_blocks
from amc_env.prior.sensitivity import measure_sensitivities
from amc_env.prior.stock_plans import StockWall, best_stock_plan
from amc_env.problem.build_wall import Constraints
from amc_env.problem.setup import Setup
from amc_env.recovery.pruner import Pruner
from amc_env.reward import Reward
from amc_env.surgery.plan import Plan


@dataclass(frozen=True)
class Problem:
    """Choose a level for each of `analysis.decisions`, within the `constraints`, to maximise the `reward`."""

    analysis: Analysis
    splits: Splits
    constraints: Constraints
    prior: Prior
    evaluator: Evaluator
    reward: Reward

    @classmethod
    def of(cls, setup: Setup, constraints: Constraints, prior: Prior, evaluator: Evaluator) -> Self:
        reward = Reward(str(setup.settings.reward), is_user_metric=setup.user_metric is not None)
        return cls(setup.analysis, setup.splits, constraints, prior, evaluator, reward)

    def plan(self, levels: Sequence[int]) -> Plan:
        return self.evaluator.pruner.plan(levels)

    def score_episode(self, levels: Sequence[int]) -> tuple[float, dict[str, Any]]:
        """The reward and the last `info` of an episode that ends with `levels`."""
        score, latency = self.evaluator.map([self.plan(levels)], "episode")[0].score, self.constraints.latency
        macs, params = (int(self.analysis.costs[cost](levels)) for cost in ("macs", "params"))
        return self.reward(score, macs), {
            "action_list": self.analysis.action_list(levels),
            "widths": list(levels),
            "accuracy": score.accuracy,
            "divergence": score.divergence,
            "macs": macs,
            "params": params,
            "pruning_ratio": 1 - macs / self.analysis.macs,
        } | ({"latency": round(float(latency.model(levels)), 6)} if latency else {})


def build_evaluator(setup: Setup, pool: Pool | None = None) -> Evaluator:
    """Calibrate, and rank every decision. One evaluator serves every budget."""
    pruner = Pruner(setup.analysis, setup.calibration, setup.settings.criterion, setup.defaults.proxy_samples)
    return Evaluator(setup.model, pruner, setup.splits, pool, refits=setup.settings.recovery != "none")


def build_problem(setup: Setup, constraints: Constraints, evaluator: Evaluator) -> Problem:
    """Measure the prior under `constraints`. Probes that another budget has made come from the evaluator's cache."""

    def probe(split: Split, rows: Sequence[Sequence[int]]) -> list[float]:
        plans = [evaluator.pruner.plan(levels) for levels in rows]
        return [evaluation.score.divergence for evaluation in evaluator.map(plans, split)]

    wall = constraints.wall
    sensitivities = measure_sensitivities(setup.analysis, wall, evaluator.pruner.errors, partial(probe, "probe"))
    if isinstance(wall, StockWall):
        wall, levels = best_stock_plan(wall, sensitivities, partial(probe, "block_probe"))
        return Problem.of(setup, replace(constraints, wall=wall), Prior(levels, sensitivities), evaluator)
    return Problem.of(setup, constraints, search_blocks(wall, sensitivities, partial(probe, "block_probe")), evaluator)


def prepare_problem(setup: Setup) -> Problem:
    """All the slow steps in order, for the setup's own budget."""
    constraints = setup.constraints.with_latency(setup.analysis, setup.profiler)
    return build_problem(setup, constraints, build_evaluator(setup))
