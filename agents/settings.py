"""The settings of a search, and the agents by name."""

from collections.abc import Callable
from dataclasses import dataclass

from agents.baselines import Agent, FixedAgent, RandomAgent
from agents.off_policy import DDPGAgent, SACAgent
from amc_env.embedding import FEATURES
from amc_env.errors import check_choice, check_whole_number
from amc_env.options import option
from amc_env.problem import Problem
from amc_env.settings import ProblemSettings

MOST_EPISODES = 100_000


def _prior(problem: Problem) -> list[float]:
    return problem.ratios(problem.sensitivity_widths)


# Each is built from the problem, the number of episodes and the seed.
AGENTS: dict[str, Callable[[Problem, int, int], Agent]] = {
    "ddpg": lambda problem, episodes, seed: DDPGAgent(_prior(problem), len(FEATURES), episodes, seed),
    "sac": lambda problem, episodes, seed: SACAgent(_prior(problem), len(FEATURES), episodes, seed),
    "random": lambda problem, episodes, seed: RandomAgent(_prior(problem), seed),
    "sensitivity": lambda problem, episodes, seed: FixedAgent(_prior(problem)),
    "uniform": lambda problem, episodes, seed: FixedAgent(problem.ratios(problem.uniform_widths)),
}
FIXED_AGENTS = ("sensitivity", "uniform")


@dataclass(frozen=True)
class SearchSettings(ProblemSettings):
    agent: str = option(", ".join(AGENTS), "ddpg")
    episodes: int | None = option(
        f"exactly this many (default: 40 to 160, by size; 1 for {' and '.join(FIXED_AGENTS)})", None, type=int
    )
    finalists: int = option("plans that get the full refit", 3)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("agent", self.agent, AGENTS)
        if self.episodes is not None:
            check_whole_number("episodes", self.episodes, 1, MOST_EPISODES)
        check_whole_number("finalists", self.finalists, 1)

    def episode_count(self, problem: Problem) -> int:
        if self.episodes is not None:
            return self.episodes
        return 1 if self.agent in FIXED_AGENTS else problem.effort.episodes
