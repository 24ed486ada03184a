"""How many episodes an agent saves when it starts from one that was trained at another budget or depth."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
from torch import Tensor

from agents.loop.rollout import episode_objective
from agents.loop.train import train
from agents.policies.actor_critic import OffPolicyAgent
from agents.policies.registry import build_agent
from agents.settings import SearchSettings
from experiments.benchmarks.agent_comparison import prepare
from experiments.benchmarks.tables import mean_and_std
from experiments.cli.source import Source

EPISODES = 48
HEADER = ["transfer", "episodes, new agent", "episodes, reused agent", "seeds"]


def rows(shallow: Source, deep: Source, seeds: int) -> Iterator[list[str]]:
    counts: dict[str, list[list[int]]] = defaultdict(list)
    for seed in range(seeds):
        trained_at_50 = _search(shallow, 0.5, seed, None)[1]
        new, trained_at_30 = _search(shallow, 0.3, seed, None)
        reused = _search(shallow, 0.3, seed, trained_at_50)[0]
        counts[f"{shallow.model}, from 50% to 30%"].append(_episodes_to_common_best(new, reused))
        new, reused = (_search(deep, 0.3, seed, weights)[0] for weights in (None, trained_at_30))
        counts[f"at 30%, from {shallow.model} to {deep.model}"].append(_episodes_to_common_best(new, reused))
    for label, pairs in counts.items():
        yield [label, *(mean_and_std(column, 0) for column in zip(*pairs, strict=True)), str(seeds)]


def _search(
    source: Source, budget: float, seed: int, weights: Mapping[str, Tensor] | None
) -> tuple[np.ndarray, dict[str, Tensor]]:
    """Each episode's objective, and the trained agent's weights."""
    problem = prepare(source, budget, seed)[1]
    agent = build_agent(problem, SearchSettings(seed=seed), EPISODES)
    assert isinstance(agent, OffPolicyAgent)
    if weights:
        agent.start_from(weights)
    objectives = [episode_objective(problem, episode) for episode, _ in train(problem, agent, EPISODES)]
    return np.array(objectives), agent.weights()


def _episodes_to_common_best(*objectives: np.ndarray) -> list[int]:
    """For each search, the number of episodes until it reaches the highest objective that all of them reach."""
    goal = min(history.max() for history in objectives)
    return [int((history >= goal).argmax()) + 1 for history in objectives]
