"""`Pruning-v1`: the pruning problem with a measurement and a reward at every step."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from amc_env.embedding import FEATURES, MEASURED_FEATURES, budgets_left
from amc_env.env import PruningEnv
from amc_env.prior.path import PriorPath
from amc_env.problem.problem import Problem
from amc_env.shaping import Forecast


class Choice(NamedTuple):
    """For `ResidualAction`, the next step's preserve ratios: the prior's, and that of `PriorPath.safe_level`."""

    prior: float
    safe: float
    may_drop: bool
    kept_ratio: float


class StepwisePruningEnv(PruningEnv):
    """As `Pruning-v0`, but each step cuts and refits the layers that it settles, and measures their error.

    The keywords, the action, the wall and the network that an episode ends with are those of `PruningEnv`.

    **Observation**: 18 numbers in [0, 1]. The first 12 are those of `Pruning-v0`. A ratio r is given as r / (1 + r).

    - 12: the ratio of `error` to the prior's error after the same step.
    - 13 to 15: the shares of the budgets for MACs, parameters and latency that are left, if the remaining decisions
      cost their least. A cost without a budget gives 1.
    - 16: the prior's preserve ratio for this step, solved again for the budget that is left.
    - 17: the *forecast*, the ratio of the divergence that this episode is expected to end with to the prior's.

    **Reward**: the change in a potential. That is the prior's objective, with its divergence times the forecast, and
    after the last step it is the episode's own objective. So the rewards sum to `objective` minus the prior's. If the
    objective is your own `reward` or `evaluate`, the divergence says nothing of it, and all is paid at the last step.

    **Info**: that of `Pruning-v0`, and `error`: the relative squared error of the deepest refitted features, on a few
    calibration samples. The last step adds `reward`, which `Pruning-v0` would pay, and `objective`.
    """

    def _bind(self, problem: Problem) -> None:
        super()._bind(problem)
        self.observation_space = Box(0, 1, (len(FEATURES) + len(MEASURED_FEATURES),), np.float32)
        levels, self._path = problem.prior.levels, PriorPath(self._wall, problem.prior)
        self._row, self._relative_error, self._expected = self._path.row([]), 1.0, 1.0
        errors, score = problem.evaluator.measure_episode(levels)
        self._forecast = Forecast(errors, self._path.sensitivities(levels), np.array(self._evaluator.stages.measured))
        outcome = self._outcomes(levels, score, self._samples)
        self._prior_objective, self._prior_divergence = outcome["objective"], score.divergence
        self._prior_loss = score.divergence * self._outcomes.reward.divergence_weight(outcome, self._samples)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        self._row, self._relative_error, self._expected = self._path.row([]), 1.0, 1.0
        return super().reset(seed=seed, options=options)[0], {"error": 0.0}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        before, info = self._potential(), self._decide(action)
        step, error = len(self._levels) - 1, self._evaluator.error(self._levels)
        self._row = self._path.row(self._levels)
        completed = self._path.complete(self._levels, self._row)
        self._relative_error = self._forecast.relative_error(step, error)
        self._expected = self._forecast(step, error, self._path.sensitivities(completed))
        is_last = len(self._levels) == len(self._decisions)
        info |= {"error": error} | (self._outcome(self._levels) if is_last else {})
        return self._observe(), (info["objective"] if is_last else self._potential()) - before, is_last, False, info

    def _potential(self) -> float:
        return float(self._prior_objective - self._prior_loss * (self._expected - 1))

    def _next_choice(self) -> Choice:
        index = min(len(self._levels), len(self._decisions) - 1)
        prior, size = self._path.complete(self._levels[:index], self._row)[index], self._decisions[index].size
        safe, may_drop = self._path.safe_level(index, self._prior_divergence), not self._wall.min_levels[index]
        return Choice(prior / size, safe / size, may_drop, self._path.kept_ratio)

    def _observe(self) -> np.ndarray:
        error, expected = (ratio / (1 + ratio) for ratio in (self._relative_error, self._expected))
        measured = [error, *budgets_left(self._wall, self._levels), self._next_choice().prior, expected]
        return np.concatenate([super()._observe(), np.clip(measured, 0, 1)], dtype=np.float32)
