"""Our agents against each other, and what each part of the method adds. One seed's preparation serves all."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, reduce

from agents.loop.train import train
from agents.policies.registry import build_agent
from agents.selection.candidates import Candidates, choose_candidates
from agents.settings import AGENTS, SearchSettings
from amc_env import prune
from amc_env.evaluation.evaluator import Evaluator
from amc_env.prior.allocation import uniform_levels
from amc_env.problem.problem import Problem, prepare_problem
from amc_env.problem.setup import Setup, check_inputs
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
def prepare(source: Source, budget: float, seed: int) -> tuple[Setup, Problem, float]:
    """The problem with its prior, and the seconds that this took."""
    start, settings = time.perf_counter(), SearchSettings(budget=budget, seed=seed)
    loaded = load(source, settings.calibration_images + settings.validation_images, seed)
    setup = check_inputs(loaded.model, loaded.train, settings, loaded.validation)
    return setup, prepare_problem(setup), time.perf_counter() - start


@cache
def ours(source: Source, budget: float, seed: int, name: str) -> Entry:
    """What `search` delivers with default settings and this agent."""
    referee, (setup, problem, prepared) = referee_of(source), prepare(source, budget, seed)
    # A new evaluator has no cached scores, so an earlier agent's episodes do not come free.
    problem = replace(problem, evaluator=Evaluator(setup.model, problem.evaluator.pruner, setup.splits))
    start, settings = time.perf_counter() - prepared, SearchSettings(budget=budget, seed=seed, agent=name)
    count = settings.episode_count(setup.defaults.episodes)
    episodes = [episode for episode, _ in train(problem, build_agent(problem, settings, count), count)]
    chosen = choose_candidates(problem, episodes, settings.finalists)
    model = reduce(Candidates.merge, (Candidates.refit(problem, levels) for levels in chosen)).model
    passes = (time.perf_counter() - start) / referee.test_pass
    return Entry(referee.macs(model), referee.accuracy(model), passes)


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
    referee, (setup, problem, _) = referee_of(source), prepare(source, AGENTS_BUDGET, seed)
    model, samples = setup.model, setup.calibration
    uniform = uniform_levels(problem.constraints.wall, problem.analysis.sizes)

    def linear(pruner: Pruner, levels: Sequence[int]) -> float:
        return referee.accuracy(pruner.refit(pruner.plan(levels), rounds=0).as_module(model))

    yield (
        "uniform widths, channels by L1 norm",
        referee.accuracy(prune(model, samples, problem.analysis.action_list(uniform))),
    )
    yield "the linear refit", linear(Pruner(problem.analysis, samples, "l1"), uniform)
    yield "channels by backward elimination", linear(problem.evaluator.pruner, uniform)
    yield "fitting what passes the activation", ours(source, AGENTS_BUDGET, seed, "uniform").accuracy
    yield "sensitivity widths", ours(source, AGENTS_BUDGET, seed, "sensitivity").accuracy
    yield "DDPG", ours(source, AGENTS_BUDGET, seed, "ddpg").accuracy
