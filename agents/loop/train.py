"""The training loop: the agent proposes action lists, each is rolled out, and the agent learns from it."""

from collections.abc import Iterator, Sequence

from agents.loop.rollout import Episode, episode_objective, final_levels, rollout
from agents.policies.agent import Agent
from amc_env.env import PruningEnv
from amc_env.problem.problem import Problem


def train(
    problem: Problem, agent: Agent, episodes: int, workers: int | None = None, logged: Sequence[Episode] = ()
) -> Iterator[tuple[Episode, dict[str, float]]]:
    """Yield each episode with the agent's training metrics. With `workers`, that many are proposed at a time.

    To resume a run, its `logged` episodes are replayed with their logged scores. That runs no network, and it brings
    the agent and its random generators back to the same state, so none of that state has to be stored.
    """
    env, at_once = PruningEnv._from_problem(problem), workers or 1
    for episode in logged:
        problem.evaluator.cache_score(problem.plan(episode.widths), "episode", episode.score)
    for first in range(0, episodes, at_once):
        proposals = agent.propose(min(at_once, episodes - first))
        if workers:  # score the new plans in parallel, so that the rollouts find them in the evaluator's cache
            new = proposals[max(len(logged) - first, 0) :]
            problem.evaluator.map([problem.plan(final_levels(problem, action_list)) for action_list in new], "episode")
        for number, action_list in enumerate(proposals, first):
            if number < len(logged):
                episode, observations = logged[number], rollout(env, logged[number].action_list, number)[1]
            else:
                episode, observations = rollout(env, action_list, number)
            yield episode, agent.learn(observations, episode.action_list, episode_objective(problem, episode))
