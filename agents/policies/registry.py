"""The agents by name."""

from pathlib import Path

from torch import Tensor

from agents.policies.actor_critic import DDPGAgent, OffPolicyAgent, SACAgent
from agents.policies.baselines import Agent, EvolutionAgent, FixedAgent, RandomAgent
from agents.policies.checkpoint import load_policy
from agents.policies.neighbourhood import REACH, Neighbourhood
from agents.settings import FIXED_AGENTS, SearchSettings
from amc_env.problem.problem import Problem

TRAINED: dict[str, type[OffPolicyAgent]] = {"ddpg": DDPGAgent, "sac": SACAgent}
# A share of the weights is often far below a share of the channels, and under 2:4 the only step is a half.
SPARSE_REACH = 0.1
TWO_OF_FOUR_REACH = 0.5


def episode_count(settings: SearchSettings, problem: Problem) -> int:
    return settings.episodes or (1 if settings.agent in FIXED_AGENTS else problem.effort.episodes)


def read_policy(settings: SearchSettings) -> dict[str, Tensor] | None:
    if settings.start_from is None:
        return None
    return load_policy(Path(settings.start_from), settings.agent, TRAINED[settings.agent].shapes())


def build_agent(settings: SearchSettings, problem: Problem) -> Agent:
    if settings.agent in FIXED_AGENTS:
        widths = problem.uniform_widths if settings.agent == "uniform" else problem.sensitivity_widths
        return FixedAgent(problem.ratios(widths))
    pattern = problem.analysis.pattern
    reach = REACH if pattern is None else TWO_OF_FOUR_REACH if pattern.is_two_of_four else SPARSE_REACH
    around = Neighbourhood(
        problem.wall, problem.analysis.widths, problem.sensitivity_widths, problem.sensitivity, reach
    )
    if settings.agent not in TRAINED:
        return (EvolutionAgent if settings.agent == "evolution" else RandomAgent)(around, settings.seed)
    agent = TRAINED[settings.agent](around, episode_count(settings, problem), settings.seed)
    if (policy := read_policy(settings)) is not None:
        agent.start_from(policy)
    return agent
