"""The agents by name, each with its environment. `AGENTS` in `agents/settings.py` lists the same names."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from agents.policies.actor_critic import ActorCriticAgent
from agents.policies.agent import Agent
from agents.policies.baselines import FixedAgent, RandomAgent
from agents.policies.checkpoint import StoredPolicy, load_policy
from agents.policies.evolution import EvolutionAgent, Round
from agents.settings import SearchSettings
from amc_env.env import ObjectiveEnv
from amc_env.evaluation.splits import Split
from amc_env.prior.allocation import uniform_levels
from amc_env.problem.problem import Problem
from amc_env.stepwise_env import StepwisePruningEnv
from amc_env.wrappers import DepthObservation, Env, ResidualAction


def learning_env(problem: Problem) -> Env:
    """Where an agent that observes acts: `Pruning-v1` around the prior, or without one, AMC's own environment."""
    if not problem.prior.is_measured:
        return ObjectiveEnv._from_problem(problem)
    return DepthObservation(ResidualAction(StepwisePruningEnv._from_problem(problem)), len(problem.analysis.decisions))


def _actor_critic(name: str, problem: Problem, settings: SearchSettings) -> Agent:
    steps, has_prior = len(problem.analysis.decisions), problem.prior.is_measured
    agent = ActorCriticAgent(name, learning_env(problem), steps, has_prior, settings.seed)
    if policy := read_policy(settings):
        agent.start_from(policy.weights)
    return agent


def _evolution(problem: Problem, settings: SearchSettings) -> Agent:
    def objectives(split: Split, rows: Sequence[Sequence[int]]) -> list[float]:
        """On the scale of the episodes' objective, whose divergence penalty depends on their number of samples."""
        return [outcome["objective"] for outcome in problem.evaluate(rows, split, samples)]

    # The user's metric brings its own data, so there are no other samples to race on.
    splits: list[Split] = [] if problem.outcomes.reward.is_user_metric else ["second_round", "third_round"]
    rounds: list[Round] = [(len(problem.splits[s]), partial(objectives, s)) for s in splits if len(problem.splits[s])]
    env, wall, samples = ObjectiveEnv._from_problem(problem), problem.constraints.wall, len(problem.splits.episode)
    return EvolutionAgent(env, wall, problem.analysis.sizes, problem.prior.levels, samples, rounds, settings.seed)


def _random(problem: Problem, settings: SearchSettings) -> Agent:
    return RandomAgent(learning_env(problem), len(problem.analysis.decisions), problem.prior.is_measured, settings.seed)


def _sensitivity(problem: Problem, settings: SearchSettings) -> Agent:
    return FixedAgent(ObjectiveEnv._from_problem(problem), problem.analysis.action_list(problem.prior.levels))


def _uniform(problem: Problem, settings: SearchSettings) -> Agent:
    levels = uniform_levels(problem.constraints.wall, problem.analysis.sizes)
    return FixedAgent(ObjectiveEnv._from_problem(problem), problem.analysis.action_list(levels))


BUILDERS: dict[str, Callable[[Problem, SearchSettings], Agent]] = {
    "ddpg": partial(_actor_critic, "ddpg"),
    "sac": partial(_actor_critic, "sac"),
    "evolution": _evolution,
    "random": _random,
    "sensitivity": _sensitivity,
    "uniform": _uniform,
}


def build_agent(problem: Problem, settings: SearchSettings) -> Agent:
    assert isinstance(settings.agent, str)
    return BUILDERS[settings.agent](problem, settings)


def read_policy(settings: SearchSettings) -> StoredPolicy | None:
    """The weights that `--start-from` names, if it is given."""
    if settings.start_from is None:
        return None
    return load_policy(Path(settings.start_from), str(settings.agent), settings.prior)
