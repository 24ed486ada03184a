"""Playing an episode, and ranking those that were played."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from amc_env.problem.problem import Problem


@dataclass(frozen=True)
class Episode:
    """A line of `episodes.jsonl`. It holds no time, so that one seed gives one file.

    `latency` is the cost model's share of the original's, under a latency budget.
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
    def standing(self) -> tuple[float, float]:
        """Accuracy on a few hundred images is coarse, so divergence breaks its ties."""
        return self.reward, -self.divergence


def play(env: gymnasium.Env[Any, Any], action_list: Sequence[float], number: int) -> tuple[Episode, np.ndarray]:
    """The episode that asks for these ratios, and what each of its steps observed."""
    observations, wall_hits = [env.reset()[0]], 0
    for ratio in action_list:
        observation, reward, _, _, info = env.step(_as_action(ratio))
        observations.append(observation)
        wall_hits += info["wall_hit"]
    outcome = ("action_list", "widths", "accuracy", "divergence", "macs", "params", "pruning_ratio", "latency")
    episode = Episode(
        number, reward=float(reward), wall_hits=wall_hits, **{name: info[name] for name in outcome if name in info}
    )
    return episode, np.array(observations[:-1])


def widths_asked(problem: Problem, action_list: Sequence[float]) -> list[int]:
    """Those that `play` will end with."""
    shares = [(float(_as_action(ratio)[0]) + 1) / 2 for ratio in action_list]
    return problem.wall.admit([share * width for share, width in zip(shares, problem.analysis.widths, strict=True)])


def _as_action(ratio: float) -> np.ndarray:
    return np.array([2 * ratio - 1], dtype=np.float32).clip(-1, 1)


def distinct(episodes: Iterable[Episode]) -> list[Episode]:
    """The first episode with each action list."""
    first: dict[tuple[int, ...], Episode] = {}
    for episode in episodes:
        first.setdefault(tuple(episode.widths), episode)
    return list(first.values())


def by_reward(episodes: Iterable[Episode]) -> list[Episode]:
    return distinct(sorted(episodes, key=lambda episode: episode.standing, reverse=True))
