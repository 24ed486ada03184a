"""Chooses the loop that runs a search's episodes."""

from collections.abc import Sequence
from itertools import takewhile

from agents.loop.episode import Episode
from agents.loop.own_algorithm import Report, train_own_algorithm
from agents.loop.train import train
from agents.policies.agent import Agent
from agents.policies.registry import build_agent, learning_env
from agents.settings import SearchSettings
from amc_env.problem.problem import Problem


def run_episodes(
    problem: Problem, settings: SearchSettings, count: int, logged: Sequence[Episode], report: Report
) -> Agent | None:
    """Report the `logged` episodes, then new ones up to `count`. Returns the agent, if a built-in one has run."""
    for episode in logged[:1]:  # the environment measures the prior when it is built
        problem.evaluator.episodes.remember(episode.widths, episode.score, episode.errors)
    if callable(settings.agent):
        train_own_algorithm(problem, learning_env(problem), settings.agent, count, settings.seed, logged, report)
        return None
    # An older release logged no actions. Its episodes stay in the run, but the agent cannot learn from them.
    older = list(takewhile(lambda episode: not episode.actions, logged))
    if not all(report(episode, {}) for episode in older) or len(older) == count:
        return None
    agent = build_agent(problem, settings)
    for episode, metrics in train(problem, agent, range(len(older), count), settings.workers or 1, logged):
        if not report(episode, metrics):
            break
    return agent
