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
from experiments.benchmarks.tables import spread
from experiments.cli.source import Source

EPISODES = 48
HEADER = ["from one search to another", "episodes to the best merit that both reach: new", "reused", "seeds"]


def rows(shallow: Source, deep: Source, seeds: int) -> Iterator[list[str]]:
    counts: dict[str, list[list[int]]] = defaultdict(list)
    for seed in range(seeds):
        half = _search(shallow, 0.5, seed, None)[1]
        new, third = _search(shallow, 0.3, seed, None)
        counts[f"{shallow.model}, from 50% to 30%"].append(_race(new, _search(shallow, 0.3, seed, half)[0]))
        new, reused = (_search(deep, 0.3, seed, weights)[0] for weights in (None, third))
        counts[f"at 30%, from {shallow.model} to {deep.model}"].append(_race(new, reused))
    for label, pairs in counts.items():
        yield [label, *(spread(column, 0) for column in zip(*pairs, strict=True)), str(seeds)]


def _search(
    source: Source, budget: float, seed: int, weights: Mapping[str, Tensor] | None
) -> tuple[np.ndarray, dict[str, Tensor]]:
    """Each episode's merit, and the trained agent."""
    problem = prepare(source, budget, seed)[1]
    agent = build_agent(problem, SearchSettings(seed=seed), EPISODES)
    assert isinstance(agent, OffPolicyAgent)
    if weights:
        agent.start_from(weights)
    objectives = [episode_objective(problem, episode) for episode, _ in train(problem, agent, EPISODES)]
    return np.array(objectives), agent.weights()


def _race(*objectives: np.ndarray) -> list[int]:
    """Each search's episodes to the best merit that all of them reach."""
    goal = min(some.max() for some in objectives)
    return [int((some >= goal).argmax()) + 1 for some in objectives]
