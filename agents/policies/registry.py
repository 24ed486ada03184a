"""The agents by name. `AGENTS` in `agents/settings.py` lists the same names, for `--help`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import Tensor

from agents.policies.actor_critic import DDPGAgent, OffPolicyAgent, SACAgent
from agents.policies.agent import Agent
from agents.policies.baselines import EvolutionAgent, FixedAgent, RandomAgent
from agents.policies.checkpoint import load_policy
from agents.policies.neighbourhood import REACH, Neighbourhood
from agents.settings import SearchSettings
from amc_env.prior.allocation import uniform_levels
from amc_env.problem.problem import Problem

# Sparse layers keep much smaller shares than groups of channels do, so agents explore them in smaller steps. Under
# 2:4 the only possible step is 0.5.
SPARSE_REACH = 0.1
TWO_OF_FOUR_REACH = 0.5


def _neighbourhood(problem: Problem, settings: SearchSettings) -> Neighbourhood:
    pattern, prior = settings.pattern, problem.prior
    reach = REACH if pattern is None else TWO_OF_FOUR_REACH if pattern.is_two_of_four else SPARSE_REACH
    return Neighbourhood(problem.constraints.wall, problem.analysis.sizes, prior.levels, prior.sensitivities, reach)


def _actor_critic(name: str, problem: Problem, settings: SearchSettings, episodes: int) -> Agent:
    agent = ACTOR_CRITICS[name](_neighbourhood(problem, settings), episodes, settings.seed)
    if (weights := read_policy(settings)) is not None:
        agent.start_from(weights)
    return agent


def _evolution(problem: Problem, settings: SearchSettings, episodes: int) -> Agent:
    return EvolutionAgent(_neighbourhood(problem, settings), settings.seed)


def _random(problem: Problem, settings: SearchSettings, episodes: int) -> Agent:
    return RandomAgent(_neighbourhood(problem, settings), settings.seed)


def _sensitivity(problem: Problem, settings: SearchSettings, episodes: int) -> Agent:
    return FixedAgent(problem.analysis.action_list(problem.prior.levels))


def _uniform(problem: Problem, settings: SearchSettings, episodes: int) -> Agent:
    return FixedAgent(problem.analysis.action_list(uniform_levels(problem.constraints.wall, problem.analysis.sizes)))


ACTOR_CRITICS: dict[str, type[OffPolicyAgent]] = {"ddpg": DDPGAgent, "sac": SACAgent}
BUILDERS: dict[str, Callable[[Problem, SearchSettings, int], Agent]] = {
    **{name: partial(_actor_critic, name) for name in ACTOR_CRITICS},
    "evolution": _evolution,
    "random": _random,
    "sensitivity": _sensitivity,
    "uniform": _uniform,
}


def build_agent(problem: Problem, settings: SearchSettings, episodes: int) -> Agent:
    return BUILDERS[settings.agent](problem, settings, episodes)


def read_policy(settings: SearchSettings) -> dict[str, Tensor] | None:
    """The weights that `--start-from` names, if it is given."""
    if settings.start_from is None:
        return None
    return load_policy(Path(settings.start_from), settings.agent, ACTOR_CRITICS[settings.agent].shapes())
