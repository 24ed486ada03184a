"""The pruning problem as a Gymnasium environment."""

from typing import Any, ClassVar, Self

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from torch import nn

from amc_env.constraints.budget import BudgetLike
from amc_env.constraints.widths import nearest
from amc_env.data.reading import Data
from amc_env.embedding import FEATURES, dynamic_features, static_features
from amc_env.errors import InputError
from amc_env.evaluation.metrics import Metric
from amc_env.graph.groups import Group
from amc_env.latency.profiler import Timer
from amc_env.problem.problem import Problem, prepare_problem
from amc_env.problem.setup import check_inputs
from amc_env.settings import ProblemSettings


class PruningEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    """An episode chooses the width of each group of `model` in turn, and is rewarded for the resulting network.

    **Observation**: 12 numbers in [0, 1] that describe the next group.

    - 0: its index.
    - 1: its structure: 0 plain, 1/3 inside a residual block, 2/3 through a depthwise layer, 1 a residual sum.
    - 2 to 5: the input channels, output channels, stride and kernel elements of the first layer that produces it.
    - 6, 7: the parameters and MACs of all layers that it touches.
    - 8: its sensitivity, the divergence expected if it alone is halved. With `prior="none"` it is 0.
    - 9: the share of the budgeted cost that earlier steps removed.
    - 10: the share of that cost that would be saved if every group after this one had width 0.
    - 11: the previous step's preserve ratio, or 1 at the first step.

    Numbers 0 and 2 to 8 are divided by their largest value among the groups.

    **Action**: one number a in [-1, 1], which asks for the preserve ratio (a + 1) / 2. The group gets the nearest
    width in `feasible_widths()`, those from which the budget can still be met. This restriction is called the *wall*,
    and it means that no sequence of actions exceeds the budget. A width of 0 for a block's first group drops the block,
    and its other groups get 0 too. With sparse weights, each step is a layer, and "width" means its non-zero weights in
    hundredths, or in whole blocks of weights if it has fewer than 100. Under 2:4 it is 1 for sparse and 2 for dense.

    **Reward**: 0 until the last step. That step prunes the network, applies the proxy refit, and returns the accuracy
    on validation samples. With `reward="flops"` it returns -(1 - accuracy) * log(MACs), and with `"divergence"` minus
    the divergence from the original's outputs. `reward` may also be a function of the last `info`.

    **End**: terminated after the last group; never truncated.

    **Info**: `group`, `width`, `action` (the preserve ratio after the wall) and `wall_hit` (whether the wall changed
    the width, beyond rounding it). The last step adds `action_list`, `widths`, `accuracy`, `divergence`, `macs`,
    `params` and `pruning_ratio` (the share of the MACs removed). Under a latency budget it also adds `latency`, the
    predicted share of the original's.

    Without class labels or `evaluate`, the reward is `"divergence"`, and `accuracy` is None.

    `data` and `validation` are as in `agents.search`. Without `validation`, the validation samples are drawn from
    `data`. `evaluate(model) -> float` replaces the accuracy, and `timer(onnx_path) -> ms` replaces this machine's
    timing. The other keywords are `reward`, `prior`, `divergence`, `output`, `submodule`, `criterion`, `recovery`,
    `granularity`, `pooling`, `bounds`, `exclude`, `round_to`, `keep_blocks`, `stock_config`, `runtime`,
    `latency_batch`, `latency_threads`, `calibration_samples`, `validation_samples`, `episode_samples`, `device` and
    `seed`. The three counts may also be written with `_images`. An episode's network is refitted unless `recovery` is
    "none", and is never distilled.

    The constructor calibrates and measures sensitivities, which can take minutes. Episodes are deterministic, and
    `model` is never changed.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": []}  # type: ignore[misc]

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        budget: BudgetLike = 0.5,
        *,
        validation: Data | None = None,
        evaluate: Metric | None = None,
        timer: Timer | None = None,
        render_mode: None = None,
        **settings: Any,
    ) -> None:
        checked = ProblemSettings.from_keywords(budget=budget, **settings)
        self._bind(prepare_problem(check_inputs(model, data, checked, validation, evaluate, timer)))

    @classmethod
    def _from_problem(cls, problem: Problem) -> Self:
        """For `agents`, which builds its own problem. The underscore keeps this out of the public interface."""
        env = cls.__new__(cls)
        env._bind(problem)
        return env

    def _bind(self, problem: Problem) -> None:
        self.observation_space = Box(0, 1, (len(FEATURES),), np.float32)
        self.action_space = Box(-1, 1, (1,), np.float32)
        # The environment is sent to the workers, so it keeps no part of `problem` that holds the user's module.
        self._decisions, self._wall, prior = problem.analysis.decisions, problem.constraints.wall, problem.prior
        self._evaluator, self._outcomes = problem.evaluator.episodes, problem.outcomes
        self._static_features = static_features(problem.analysis, prior.sensitivities if prior.is_measured else None)
        self._samples = len(problem.splits.episode)
        self._levels: list[int] = []

    @property
    def groups(self) -> tuple[Group, ...]:
        """One entry for each step, with its `name` and original `width`."""
        return tuple(Group(d.name, d.size, d.producers, d.layers, d.lock, d.step) for d in self._decisions)

    def feasible_widths(self) -> list[int]:
        """The widths that the wall allows at the next step."""
        self._require_episode()
        return list(self._wall.feasible(self._levels).tolist())

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._levels = []
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        info = self._decide(action)
        if len(self._levels) < len(self._decisions):
            return self._observe(), 0.0, False, False, info
        reward, outcome = self._pay(self._outcome(self._levels))
        return self._observe(), reward, True, False, info | outcome

    def _pay(self, outcome: dict[str, Any]) -> tuple[float, dict[str, Any]]:
        return outcome["reward"], {key: value for key, value in outcome.items() if key not in ("reward", "objective")}

    def _decide(self, action: np.ndarray) -> dict[str, Any]:
        """Give the next decision its level, and return the step's `info`."""
        values = np.asarray(action, dtype=np.float64).flatten()
        if len(values) != 1 or np.isnan(values[0]):
            raise InputError(f"the action is {action!r}: give one number in [-1, 1]")
        self._require_episode()
        index = len(self._levels)
        decision = self._decisions[index]
        wanted = (np.clip(values[0], -1, 1) + 1) / 2 * decision.size
        level = self._wall.step(self._levels, wanted)
        self._levels.append(level)
        is_in_dropped_block = not level and int(self._wall.gates[index]) != index
        return {
            "group": decision.name,
            "width": level,
            "action": level / decision.size,
            "wall_hit": not is_in_dropped_block and level != nearest(self._wall.choices[index], wanted),
        }

    def _outcome(self, levels: list[int]) -> dict[str, Any]:
        return self._outcomes(levels, self._evaluator.score(levels), self._samples)

    def _require_episode(self) -> None:
        if len(self._levels) == len(self._decisions):
            raise gymnasium.error.ResetNeeded("the episode has ended: call reset()")

    def _observe(self) -> np.ndarray:
        static = self._static_features[min(len(self._levels), len(self._decisions) - 1)]
        dynamic = dynamic_features(self._wall.limits[0], self._outcomes.space.sizes, self._levels)
        return np.concatenate([static, dynamic], dtype=np.float32)


class ObjectiveEnv(PruningEnv):
    """For a search: `Pruning-v0`, except that the last step pays the objective, and its `info` has both numbers."""

    def _pay(self, outcome: dict[str, Any]) -> tuple[float, dict[str, Any]]:
        return outcome["objective"], outcome
