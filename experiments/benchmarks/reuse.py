"""How many episodes an agent saves when it starts from one that was trained at another budget or depth."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from agents.loop.train import train
from agents.policies.actor_critic import ActorCriticAgent
from agents.policies.registry import build_agent
from agents.settings import SearchSettings
from experiments.benchmarks.problems import Case, prepare
from experiments.benchmarks.tables import mean_and_std

EPISODES = 100
# Each benchmark's pairs of problems: the agent is trained on the first, and reused on the second.
TRANSFERS = {
    "reuse": [(Case("resnet20", 0.5), Case("resnet20", 0.3)), (Case("resnet20", 0.3), Case("resnet56", 0.3))],
    "reuse-distilbert": [(Case("distilbert-20", 0.25), Case("distilbert-20", 0.15))],
}
HEADER = ["transfer", "episodes, new agent", "episodes, reused agent", "seeds"]


def rows(name: str, data: Path | None, seeds: int) -> Iterator[list[str]]:
    counts: dict[str, list[list[int]]] = defaultdict(list)
    for seed in range(seeds):
        for first, second in TRANSFERS[name]:
            trained = _search(first, data, seed, None)[1]
            new, reused = (_search(second, data, seed, weights)[0] for weights in (None, trained))
            counts[f"from {first.label} to {second.label}"].append(_episodes_to_common_best(new, reused))
    for label, pairs in counts.items():
        yield [label, *(mean_and_std(column, 0) for column in zip(*pairs, strict=True)), str(seeds)]


def _search(
    case: Case, data: Path | None, seed: int, weights: Mapping[str, Tensor] | None
) -> tuple[np.ndarray, dict[str, Tensor]]:
    """Each episode's objective, and the trained agent's weights."""
    problem = prepare(case.source(data), case.budget, seed)[1]
    agent = build_agent(problem, SearchSettings(seed=seed))
    assert isinstance(agent, ActorCriticAgent)
    if weights:
        agent.start_from(weights)
    return np.array([episode.objective for episode, _ in train(problem, agent, range(EPISODES))]), agent.weights()


def _episodes_to_common_best(*objectives: np.ndarray) -> list[int]:
    """For each search, the number of episodes until it reaches the highest objective that all of them reach."""
    goal = min(history.max() for history in objectives)
    return [int((history >= goal).argmax()) + 1 for history in objectives]
