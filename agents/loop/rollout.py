"""Running one episode in the environment, and ranking finished episodes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from amc_env.evaluation.metrics import Score
from amc_env.problem.problem import Problem


@dataclass(frozen=True)
class Episode:
    """One line of `episodes.jsonl`. It holds no timings, so that a seed always gives the same file.

    `widths` is the stored name for the decisions' levels. `latency`, under a latency budget, is the predicted share of
    the original's.
    """

    episode: int
    action_list: list[float]
    widths: list[int]
    reward: float
    accuracy: float | None
    divergence: float
    macs: int
    params: int
    pruning_ratio: float
    wall_hits: int
    latency: float | None = None

    @property
    def score(self) -> Score:
        return Score(self.accuracy, self.divergence)

    @property
    def sort_key(self) -> tuple[float, float]:
        """Higher is better. Accuracy on a few hundred samples often ties, and the lower divergence then wins."""
        return self.reward, -self.divergence


def rollout(env: gymnasium.Env[Any, Any], action_list: Sequence[float], number: int) -> tuple[Episode, np.ndarray]:
    """Run an episode that asks for these preserve ratios. Also returns the observation before each step."""
    observations, wall_hits = [env.reset()[0]], 0
    for ratio in action_list:
        observation, reward, _, _, info = env.step(_as_action(ratio))
        observations.append(observation)
        wall_hits += info["wall_hit"]
    logged = ("action_list", "widths", "accuracy", "divergence", "macs", "params", "pruning_ratio", "latency")
    episode = Episode(
        number, reward=float(reward), wall_hits=wall_hits, **{name: info[name] for name in logged if name in info}
    )
    return episode, np.array(observations[:-1])


def final_levels(problem: Problem, action_list: Sequence[float]) -> list[int]:
    """The levels that `rollout` will end with, including the rounding of each action to float32."""
    ratios = [(float(_as_action(ratio)[0]) + 1) / 2 for ratio in action_list]
    return problem.constraints.wall.project([r * size for r, size in zip(ratios, problem.analysis.sizes, strict=True)])


def episode_objective(problem: Problem, episode: Episode) -> float:
    return problem.reward.objective(episode.score, episode.macs, len(problem.splits.episode))


def distinct(episodes: Iterable[Episode]) -> list[Episode]:
    """The first episode with each action list."""
    first: dict[tuple[int, ...], Episode] = {}
    for episode in episodes:
        first.setdefault(tuple(episode.widths), episode)
    return list(first.values())


def by_reward(episodes: Iterable[Episode]) -> list[Episode]:
    return distinct(sorted(episodes, key=lambda episode: episode.sort_key, reverse=True))


def _as_action(ratio: float) -> np.ndarray:
    return np.array([2 * ratio - 1], dtype=np.float32).clip(-1, 1)
