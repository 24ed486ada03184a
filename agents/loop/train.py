"""The episodes of a search, in rounds: the agent proposes one for each worker, and learns from them in order."""

from collections.abc import Iterator, Sequence

from agents.loop.rollout import Episode, play, widths_asked
from agents.parallel.pool import WorkerPool
from agents.policies.baselines import Agent
from agents.selection.candidates import objective
from amc_env.env import PruningEnv
from amc_env.evaluation.metrics import Score
from amc_env.problem.problem import Problem


def play_rounds(
    problem: Problem, agent: Agent, total: int, workers: WorkerPool | None = None, logged: Sequence[Episode] = ()
) -> Iterator[tuple[Episode, dict[str, float]]]:
    """Each episode, and the agent's figures.

    The `logged` episodes of a stopped run are played again with the scores that they had. That takes no network, and
    leaves the agent and its generators as they were, so none of their state has to be stored.
    """
    env, at_once = PruningEnv._of(problem), workers.count if workers else 1
    problem.scores |= {tuple(episode.widths): Score(episode.accuracy, episode.divergence) for episode in logged}
    for first in range(0, total, at_once):
        proposals = agent.propose(min(at_once, total - first))
        if workers:
            asked = [tuple(widths_asked(problem, ratios)) for ratios in proposals[max(len(logged) - first, 0) :]]
            fresh = [widths for widths in dict.fromkeys(asked) if widths not in problem.scores]
            problem.scores |= zip(fresh, workers.score(problem, fresh), strict=True)
        for number, ratios in enumerate(proposals, first):
            episode, observations = play(env, logged[number].action_list if number < len(logged) else ratios, number)
            episode = logged[number] if number < len(logged) else episode
            yield episode, agent.learn(observations, episode.action_list, objective(problem, episode))
