"""The pruning problem as a Gymnasium environment."""

from typing import Any, ClassVar, Self

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from torch import nn

from amc_env.constraints.budget import BudgetLike
from amc_env.constraints.widths import nearest
from amc_env.data.samples import Data
from amc_env.embedding import FEATURES, embed_groups
from amc_env.errors import InputError
from amc_env.evaluation.evaluator import Metric
from amc_env.graph.groups import Group
from amc_env.latency.profiler import Timer
from amc_env.problem.problem import Problem
from amc_env.settings import ProblemSettings


class PruningEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    """An episode decides the width of each group of `model` in turn, and is paid for the network that results.

    **Observation**: 12 numbers in [0, 1] about the group to be decided: its index, kind of block, input and
    output channels, stride, kernel, weight size, MACs and sensitivity, each over the largest among the groups;
    the share of the budgeted cost removed so far; the share that later groups could still remove; and the
    previous action.

    **Action**: one number a in [-1, 1], which asks for the preserve ratio (a + 1) / 2. The wall moves it to the
    nearest of `feasible_widths()`, so no sequence of actions exceeds the budget. A width of 0 for a block's first
    group drops the block, and its other groups get 0 too. With sparse weights a group is a layer, and its width the
    hundredths of its weights that stay; under 2:4 it is 1 for sparse and 2 for dense.

    **Reward**: 0 until the last step, which prunes the network, recovers it quickly and pays its validation
    accuracy. With `reward="flops"` it pays -error * log(MACs), with `"divergence"` minus the divergence.

    **End**: terminated after the last group; never truncated.

    **Info**: `group`, `width`, `action` (the preserve ratio that the wall let through) and `wall_hit`. The last
    step adds `action_list`, `widths`, `accuracy`, `divergence`, `macs`, `params` and `pruning_ratio` (the share
    of the MACs removed), and under a latency budget `latency`, the cost model's share of the original's.

    Without class labels or `evaluate`, the reward must be `"divergence"`, and `accuracy` is None.

    `data` and `validation` are (x, y) pairs of tensors, Datasets or DataLoaders; without `validation`, its
    images are drawn from `data`. `evaluate(model) -> float` replaces the accuracy, and `timer(onnx_path) -> ms` the
    clock. The other keywords are `reward`, `criterion`, `granularity`, `pooling`, `bounds`, `exclude`, `round_to`,
    `keep_blocks`, `runtime`, `latency_batch`, `latency_threads`, `calibration_images`, `validation_images`,
    `episode_images`, `device` and `seed`.
    Episodes are deterministic, and `model` is never changed.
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
        self._pose(Problem(model, data, checked, validation, evaluate, timer))

    @classmethod
    def _of(cls, problem: Problem) -> Self:
        env = cls.__new__(cls)
        env._pose(problem)
        return env

    def _pose(self, problem: Problem) -> None:
        self.observation_space = Box(0, 1, (len(FEATURES),), np.float32)
        self.action_space = Box(-1, 1, (1,), np.float32)
        self._problem = problem
        self._embeddings = embed_groups(
            problem.analysis, [curve[(len(curve) - 1) // 2] for curve in problem.sensitivity]
        )
        self._cost = problem.wall.limits[0].cost
        self._widths: list[int] = []

    @property
    def groups(self) -> tuple[Group, ...]:
        """The groups in the order of the steps, each with its `name` and original `width`."""
        return self._problem.analysis.groups

    def feasible_widths(self) -> list[int]:
        """The widths that the wall lets through at the coming step."""
        self._require_episode()
        return list(self._problem.wall.feasible(self._widths).tolist())

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._widths = []
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        values = np.asarray(action, dtype=np.float64).flatten()
        if len(values) != 1 or np.isnan(values[0]):
            raise InputError(f"the action is {action!r}: give one number in [-1, 1]")
        self._require_episode()
        wall, index = self._problem.wall, len(self._widths)
        group = self.groups[index]
        wanted = (np.clip(values[0], -1, 1) + 1) / 2 * group.width
        width = wall.step(self._widths, wanted)
        self._widths.append(width)
        is_following = not width and int(wall.gates[index]) != index
        info = {
            "group": group.name,
            "width": width,
            "action": width / group.width,
            "wall_hit": not is_following and width != nearest(wall.choices[index], wanted),
        }
        if len(self._widths) < len(self.groups):
            return self._observe(), 0.0, False, False, info
        reward, outcome = self._problem.outcome(self._widths)
        return self._observe(), reward, True, False, info | outcome

    def _require_episode(self) -> None:
        if len(self._widths) == len(self.groups):
            raise gymnasium.error.ResetNeeded("the episode has ended: call reset()")

    def _observe(self) -> np.ndarray:
        decided, original = len(self._widths), self._problem.analysis.widths
        now = self._widths + original[decided:]
        emptied = now[: decided + 1] + [0] * (len(original) - decided - 1)
        whole, cost, cost_if_emptied = self._cost(np.array([original, now, emptied]))
        previous = self._widths[-1] / original[decided - 1] if decided else 1.0
        changing = np.clip([1 - cost / whole, (cost - cost_if_emptied) / whole, previous], 0, 1)
        return np.array([*self._embeddings[min(decided, len(original) - 1)], *changing], dtype=np.float32)
