"""Our agents against each other, and what each part of the method adds. One seed's preparation serves all."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

from agents.loop.train import play_rounds
from agents.policies.registry import build_agent, episode_count
from agents.selection.candidates import Final, choose_finalists
from agents.settings import AGENTS, SearchSettings
from amc_env import prune
from amc_env.problem.problem import Problem
from amc_env.recovery.pruner import Pruner
from experiments.benchmarks.reference_evaluator import referee_of
from experiments.benchmarks.tables import spread
from experiments.cli.source import Source, load

AGENTS_BUDGET = 0.3
AGENTS_HEADER = ["agent", "accuracy, %", "above `sensitivity`", "above `random`", "above `evolution`", "seeds"]
ABLATION_HEADER = ["each row adds", "accuracy, %", "seeds"]


@dataclass(frozen=True)
class Entry:
    macs: float
    accuracy: float
    passes: float


@lru_cache(maxsize=1)
def prepare(source: Source, budget: float, seed: int) -> tuple[Problem, float]:
    """The problem with its prior, and the seconds that this took."""
    start, settings = time.perf_counter(), SearchSettings(budget=budget, seed=seed)
    loaded = load(source, settings.calibration_images + settings.validation_images, seed)
    problem = Problem(loaded.model, loaded.train, settings, loaded.validation)
    _ = problem.sensitivity_widths
    return problem, time.perf_counter() - start


@cache
def ours(source: Source, budget: float, seed: int, name: str) -> Entry:
    """What `search` delivers with default settings and this agent."""
    referee, (problem, prepared) = referee_of(source), prepare(source, budget, seed)
    problem.scores.clear()  # an earlier agent's episodes would come free
    start, settings = time.perf_counter() - prepared, SearchSettings(budget=budget, seed=seed, agent=name)
    turns = play_rounds(problem, build_agent(settings, problem), episode_count(settings, problem))
    episodes = [episode for episode, _ in turns]
    final = Final(problem)
    for widths in choose_finalists(problem, episodes, settings.finalists):
        final.enter(widths)
    passes = (time.perf_counter() - start) / referee.test_pass
    return Entry(referee.macs(final.winner), referee.accuracy(final.winner), passes)


def agent_rows(source: Source, seeds: int) -> Iterator[list[str]]:
    runs = [{name: ours(source, AGENTS_BUDGET, seed, name).accuracy for name in AGENTS} for seed in range(seeds)]
    for name in AGENTS:
        gaps = [
            "" if other == name else spread([run[name] - run[other] for run in runs], 2)
            for other in ("sensitivity", "random", "evolution")
        ]
        yield [f"`{name}`", spread([run[name] for run in runs], 2), *gaps, str(seeds)]


def ablation_rows(source: Source, seeds: int) -> Iterator[list[str]]:
    steps: dict[str, list[float]] = defaultdict(list)
    for seed in range(seeds):
        for step, accuracy in _ablate(source, seed):
            steps[step].append(accuracy)
    for step, accuracies in steps.items():
        yield [step, spread(accuracies, 2), str(seeds)]


def _ablate(source: Source, seed: int) -> Iterator[tuple[str, float]]:
    referee, problem = referee_of(source), prepare(source, AGENTS_BUDGET, seed)[0]
    model, uniform, samples = problem.model, problem.uniform_widths, problem.calibration.x

    def linear(pruner: Pruner, widths: Sequence[int]) -> float:
        return referee.accuracy(pruner.refit(widths, rounds=0).as_module(model))

    yield "uniform widths, channels by L1 norm", referee.accuracy(prune(model, samples, problem.ratios(uniform)))
    yield "the linear refit", linear(Pruner(problem.analysis, samples, "l1"), uniform)
    yield "channels by backward elimination", linear(problem.pruner, uniform)
    yield "fitting what passes the activation", ours(source, AGENTS_BUDGET, seed, "uniform").accuracy
    yield "sensitivity widths", ours(source, AGENTS_BUDGET, seed, "sensitivity").accuracy
    yield "DDPG", ours(source, AGENTS_BUDGET, seed, "ddpg").accuracy
