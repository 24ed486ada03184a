"""Playing an episode, and ranking those that were played."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from agents.baselines import Agent


@dataclass(frozen=True)
class Episode:
    """A line of `episodes.jsonl`. It holds no time, so that one seed gives one file."""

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

    @property
    def merit(self) -> tuple[float, float]:
        """Accuracy on a few hundred images is coarse, so divergence breaks its ties."""
        return self.reward, -self.divergence


def play(env: gymnasium.Env[Any, Any], agent: Agent, number: int) -> Episode:
    observation, _ = env.reset()
    steps: list[dict[str, Any]] = []
    ended = False
    while not ended:
        ratio = agent.act(len(steps), observation)
        observation, reward, ended, _, info = env.step(np.array([2 * ratio - 1], dtype=np.float32).clip(-1, 1))
        steps.append(info)
    outcome = ("action_list", "widths", "accuracy", "divergence", "macs", "params", "pruning_ratio")
    wall_hits = sum(step["wall_hit"] for step in steps)
    return Episode(number, reward=float(reward), wall_hits=wall_hits, **{name: info[name] for name in outcome})


def distinct(episodes: Iterable[Episode]) -> list[Episode]:
    """The first episode with each action list."""
    first: dict[tuple[int, ...], Episode] = {}
    for episode in episodes:
        first.setdefault(tuple(episode.widths), episode)
    return list(first.values())


def by_merit(episodes: Iterable[Episode]) -> list[Episode]:
    return distinct(sorted(episodes, key=lambda episode: episode.merit, reverse=True))


def candidates(episodes: list[Episode]) -> list[Episode]:
    """The best by reward, then the first episode, which is the prior, then by divergence and reward in turn.

    The best of many noisy rewards is partly luck, so the other two views get their chance at the full refit.
    """
    best = by_merit(episodes)
    closest = distinct(sorted(episodes, key=lambda episode: episode.divergence))
    alternating = [episode for pair in zip(closest, best, strict=True) for episode in pair]
    return distinct([best[0], episodes[0], *alternating])
