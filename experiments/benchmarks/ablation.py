"""What each part of the method adds: the refit's steps, and the way from the default search back to AMC's paper."""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from agents import search
from amc_env import prune
from amc_env.prior.allocation import uniform_levels
from amc_env.recovery.pruner import Pruner
from experiments.benchmarks.problems import prepare
from experiments.benchmarks.reference_evaluator import reference_for
from experiments.benchmarks.tables import mean_and_std
from experiments.cli.source import Source, load

REFIT_BUDGET = 0.3
REFIT_HEADER = ["each row adds", "accuracy, %", "seeds"]
COLD = {"prior": "none", "recovery": "refit"}
SEARCHES: list[dict[str, Any]] = [
    {"recovery": "refit"},
    COLD,
    COLD | {"agent": "random"},
    COLD | {"agent": "uniform"},
    COLD | {"criterion": "l1"},
    COLD | {"criterion": "l1", "recovery": "none"},
]
SEARCH_HEADER = ["flags", "accuracy, %", "episodes", "mean reward, first quarter", "last quarter", "seeds"]


def search_rows(source: Source, seeds: int) -> Iterator[list[str]]:
    reference, loaded = reference_for(source), load(source, 2**31)
    for keywords in SEARCHES:
        runs = []
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as out:
                model = search(loaded.model, loaded.train, seed=seed, out=out, quiet=True, **keywords).model
                rewards = [json.loads(line)["reward"] for line in Path(out, "episodes.jsonl").read_text().splitlines()]
            quarter = max(len(rewards) // 4, 1)
            means = (statistics.mean(part) for part in (rewards[:quarter], rewards[-quarter:]))
            runs.append((reference.accuracy(model), len(rewards), *means))
        flags = " ".join(f"--{name} {value}" for name, value in keywords.items())
        yield [f"`{flags}`", *map(mean_and_std, zip(*runs, strict=True), (2, 0, 3, 3)), str(seeds)]


def refit_rows(source: Source, seeds: int) -> Iterator[list[str]]:
    steps: dict[str, list[float]] = defaultdict(list)
    for seed in range(seeds):
        for step, accuracy in _ablate(source, seed):
            steps[step].append(accuracy)
    for step, accuracies in steps.items():
        yield [step, mean_and_std(accuracies, 2), str(seeds)]


def _ablate(source: Source, seed: int) -> Iterator[tuple[str, float]]:
    """The steps that lead up to the `uniform` agent, which adds the refit's Gauss-Newton steps."""
    reference, (setup, problem) = reference_for(source), prepare(source, REFIT_BUDGET, seed)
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
