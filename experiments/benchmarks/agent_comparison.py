"""Compare the agents, and ablate the recovery. For each seed, all of them share one prepared `Problem`."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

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
from experiments.benchmarks.reference_evaluator import reference_for
from experiments.benchmarks.tables import mean_and_std
from experiments.cli.source import Source, load

AGENTS_BUDGET = 0.3
BASELINES = ("sensitivity", "random", "evolution")
AGENTS_HEADER = ["agent", "accuracy, %", *(f"minus `{name}`" for name in BASELINES), "seeds"]
ABLATION_HEADER = ["each row adds", "accuracy, %", "seeds"]


@dataclass(frozen=True)
class Measurement:
    """One pruned network: its MACs and accuracy in per cent, and the time that pruning took in test passes."""

    macs: float
    accuracy: float
    passes: float


@lru_cache(maxsize=1)
def prepare(source: Source, budget: float, seed: int) -> tuple[Setup, Problem, float]:
    """The setup, the problem, and the seconds that it took to prepare them."""
    start, settings = time.perf_counter(), SearchSettings(budget=budget, seed=seed)
    loaded = load(source, settings.calibration_images + settings.validation_images, seed)
    setup = check_inputs(loaded.model, loaded.train, settings, loaded.validation)
    return setup, prepare_problem(setup), time.perf_counter() - start


def run_agent(source: Source, budget: float, seed: int, name: str) -> Measurement:
    """The refitted result of the agent `name`, with no early stop. Its time includes the shared preparation."""
    reference, (setup, problem, preparation_seconds) = reference_for(source), prepare(source, budget, seed)
    # A new evaluator has no cached scores, so this agent's time does not benefit from an earlier agent's episodes.
    problem = replace(problem, evaluator=Evaluator(setup.model, problem.evaluator.pruner, setup.splits))
    start, settings = time.perf_counter() - preparation_seconds, SearchSettings(budget=budget, seed=seed, agent=name)
    count = settings.episode_count(setup.defaults.episodes)
    episodes = [episode for episode, _ in train(problem, build_agent(problem, settings, count), count)]
    chosen = choose_candidates(problem, episodes, settings.finalists)
    model = reduce(Candidates.merge, (Candidates.refit(problem, levels) for levels in chosen)).model
    passes = (time.perf_counter() - start) / reference.test_pass_seconds
    return Measurement(reference.macs(model), reference.accuracy(model), passes)


def agent_rows(source: Source, seeds: int) -> Iterator[list[str]]:
    runs = [{name: run_agent(source, AGENTS_BUDGET, seed, name).accuracy for name in AGENTS} for seed in range(seeds)]
    for name in AGENTS:
        # A baseline is compared only with those before it, so that each pair appears once.
        others = BASELINES[: BASELINES.index(name)] if name in BASELINES else BASELINES
        differences = [
            mean_and_std([run[name] - run[other] for run in runs], 2) if other in others else "" for other in BASELINES
        ]
        yield [f"`{name}`", mean_and_std([run[name] for run in runs], 2), *differences, str(seeds)]


def ablation_rows(source: Source, seeds: int) -> Iterator[list[str]]:
    steps: dict[str, list[float]] = defaultdict(list)
    for seed in range(seeds):
        for step, accuracy in _ablate(source, seed):
            steps[step].append(accuracy)
    for step, accuracies in steps.items():
        yield [step, mean_and_std(accuracies, 2), str(seeds)]


def _ablate(source: Source, seed: int) -> Iterator[tuple[str, float]]:
    """The steps that lead up to the `uniform` agent, which adds the refit's Gauss-Newton steps."""
    reference, (setup, problem, _) = reference_for(source), prepare(source, AGENTS_BUDGET, seed)
    model, samples = setup.model, setup.calibration
    uniform = uniform_levels(problem.constraints.wall, problem.analysis.sizes)

    def linear_refit_accuracy(pruner: Pruner, levels: Sequence[int]) -> float:
        return reference.accuracy(pruner.refit(pruner.plan(levels), rounds=0).as_module(model))

    yield (
        "uniform widths, channels by L1 norm",
        reference.accuracy(prune(model, samples, problem.analysis.action_list(uniform))),
    )
    yield "the linear refit", linear_refit_accuracy(Pruner(problem.analysis, samples, "l1"), uniform)
    yield "channels by backward elimination", linear_refit_accuracy(problem.evaluator.pruner, uniform)
