"""The training loop of AMC (He et al., 2018): act at every decision, then learn from the episode's transitions."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

from agents.loop.episode import Episode
from agents.policies.agent import Agent, FixedActions, Policy
from amc_env.problem.problem import Problem
from amc_env.wrappers import Env, Transition


def rollout(env: Env, policy: Policy) -> list[Transition]:
    observation, done, transitions = env.reset()[0], False, []
    while not done:
        action = policy(observation)
        next_observation, reward, done, _, info = env.step(action)
        transitions.append(Transition(observation, action, float(reward), next_observation, done, info))
        observation = next_observation
    return transitions


def train(
    problem: Problem, agent: Agent, numbers: range, at_once: int = 1, logged: Sequence[Episode] = ()
) -> Iterator[tuple[Episode, dict[str, float]]]:
    """Yield the episodes with these `numbers`, each with the agent's training metrics. `at_once` run in parallel."""
    pool = problem.evaluator.pool
    env = pool.share(agent.env)
    for start in range(0, len(numbers), at_once):
        policies = {number: agent.policy() for number in numbers[start : start + at_once]}
        replayed = (replay(problem, env, logged[number]) for number in policies if number < len(logged))
        played = pool.map([partial(rollout, env, policies[number]) for number in policies if number >= len(logged)])
        for number, transitions in zip(policies, chain(replayed, played), strict=True):
            episode = logged[number] if number < len(logged) else Episode.from_transitions(number, transitions)
            yield episode, agent.learn(transitions)


def replay(problem: Problem, env: Env, episode: Episode) -> list[Transition]:
    """A logged episode's transitions, from its logged actions and measurements. This runs no network.

    Learning from them again brings the agent back to the same state, so none of that state has to be stored.
    """
    problem.evaluator.episodes.remember(episode.widths, episode.score, episode.errors)
    return rollout(env, FixedActions(episode.actions))
