"""The settings of a search, and the agents by name."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from agents.baselines import Agent, EvolutionAgent, FixedAgent, RandomAgent
from agents.neighbourhood import Neighbourhood
from agents.off_policy import DDPGAgent, OffPolicyAgent, SACAgent
from agents.run.policy import load_policy
from amc_env.errors import InputError, check_choice, check_whole_number
from amc_env.options import option
from amc_env.problem import Problem
from amc_env.settings import ProblemSettings

MOST_EPISODES = 100_000


def _around(problem: Problem) -> Neighbourhood:
    return Neighbourhood(problem.wall, problem.analysis.widths, problem.sensitivity_widths, problem.harm)


# Each is built from the problem, the number of episodes and the seed.
AGENTS: dict[str, Callable[[Problem, int, int], Agent]] = {
    "ddpg": lambda problem, episodes, seed: DDPGAgent(_around(problem), episodes, seed),
    "sac": lambda problem, episodes, seed: SACAgent(_around(problem), episodes, seed),
    "evolution": lambda problem, episodes, seed: EvolutionAgent(_around(problem), seed),
    "random": lambda problem, episodes, seed: RandomAgent(_around(problem), seed),
    "sensitivity": lambda problem, episodes, seed: FixedAgent(problem.ratios(problem.sensitivity_widths)),
    "uniform": lambda problem, episodes, seed: FixedAgent(problem.ratios(problem.uniform_widths)),
}
TRAINED_AGENTS: dict[str, type[OffPolicyAgent]] = {"ddpg": DDPGAgent, "sac": SACAgent}
FIXED_AGENTS = ("sensitivity", "uniform")


@dataclass(frozen=True)
class SearchSettings(ProblemSettings):
    agent: str = option(", ".join(AGENTS), "ddpg")
    episodes: int | None = option(
        f"exactly this many (default: 24 to 80, by size; 1 for {' and '.join(FIXED_AGENTS)})", None, type=int
    )
    finalists: int = option("plans that get the full refit", 2)
    start_from: str | os.PathLike[str] | None = option(
        "a run whose trained agent begins this search; any budget or network", None, type=Path, metavar="RUN"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("agent", self.agent, AGENTS)
        if self.episodes is not None:
            check_whole_number("episodes", self.episodes, 1, MOST_EPISODES)
        check_whole_number("finalists", self.finalists, 1)
        if self.start_from is not None and self.agent not in TRAINED_AGENTS:
            raise InputError(f"the {self.agent} agent learns nothing that it could start from: use ddpg or sac")
        if not isinstance(self.start_from, str | os.PathLike | None):
            raise InputError(f"start_from is a {type(self.start_from).__name__}: give the path of a run folder")
        _ = self._policy  # a bad file is refused now, before the long work

    @cached_property
    def _policy(self) -> dict[str, Tensor] | None:
        if self.start_from is None:
            return None
        return load_policy(Path(self.start_from), self.agent, TRAINED_AGENTS[self.agent].shapes())

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"start_from": self.start_from and str(Path(self.start_from).resolve())}

    def build_agent(self, problem: Problem) -> Agent:
        agent = AGENTS[self.agent](problem, self.episode_count(problem), self.seed)
        if self._policy is not None and isinstance(agent, OffPolicyAgent):
            agent.start_from(self._policy)
        return agent

    def episode_count(self, problem: Problem) -> int:
        if self.episodes is not None:
            return self.episodes
        return 1 if self.agent in FIXED_AGENTS else problem.effort.episodes
