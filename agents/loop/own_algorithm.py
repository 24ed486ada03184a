"""Training with the user's own Stable-Baselines3 algorithm, which runs the loop itself in `learn`."""

from collections.abc import Callable, Sequence
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from agents.loop.episode import Episode
from agents.loop.train import rollout
from agents.policies.agent import FixedActions
from agents.policies.randomness import PrivateRandomness
from amc_env.errors import InputError
from amc_env.problem.problem import Problem
from amc_env.wrappers import Env, RecordTransitions

# Is given each episode with the training metrics, and returns whether to go on.
Report = Callable[[Episode, dict[str, float]], bool]


def train_own_algorithm(
    problem: Problem,
    env: Env,
    build: Callable[[Env], Any],
    episodes: int,
    seed: int,
    logged: Sequence[Episode],
    report: Report,
) -> None:
    """With a prior, episode 0 follows it, and the algorithm does not see that episode.

    To resume, the algorithm starts again from the same seed. While it repeats the `logged` episodes, their logged
    measurements are used, and no network runs.
    """
    recorder, steps, number = RecordTransitions(env), len(problem.analysis.decisions), 0

    def remember_next() -> None:
        for episode in logged[number : number + 1]:
            problem.evaluator.episodes.remember(episode.widths, episode.score, episode.errors)

    def report_new(metrics: dict[str, float]) -> bool:
        nonlocal number
        while recorder.episodes:
            episode = Episode.from_transitions(number, recorder.episodes.pop(0))
            goes_on = report(logged[number] if number < len(logged) else episode, metrics)
            number += 1
            remember_next()
            if not goes_on or number == episodes:
                return False
        return True

    def after_step(*_: Any) -> bool:
        values = algorithm.logger.name_to_value.items()
        return report_new({name: float(value) for name, value in values if name.startswith("train/")})

    with PrivateRandomness(seed).in_use():
        algorithm = build(recorder)
        if not isinstance(algorithm, BaseAlgorithm):
            raise InputError(
                f"the agent function returns a {type(algorithm).__name__}: return a Stable-Baselines3 algorithm, as in "
                'lambda env: PPO("MlpPolicy", env)'
            )
        if algorithm.seed is None:
            algorithm.set_random_seed(seed)
        recorder.episodes.clear()
        remember_next()
        if problem.prior.is_measured:
            rollout(recorder, FixedActions([0.0] * steps))
        if report_new({}):
            before = number
            algorithm.learn((episodes - number) * steps, callback=after_step)
            if number == before:
                raise InputError("the agent ran no episode: build it on the environment that its function is given")
