"""From the winning plan to the network that the user gets, with its figures before and after."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from amc_env.copying import copy_module, working_copy
from amc_env.cost.latency import measure_latencies
from amc_env.data import Data, measure_accuracy
from amc_env.graph.export import as_arguments, run_example
from amc_env.problem import Problem
from amc_env.recovery.recovered import Recovered

# Latency is timed at batch 1 and at the largest of these batches that stays within this many MACs.
LARGER_BATCHES = (64, 16, 4)
TIMED_MACS = 10**10


@dataclass(frozen=True)
class Result:
    """`model` is the pruned network, an instance of the original's class.

    `action_list` has a preserve ratio for each of `groups`. `groups`, `before` and `after` are as in
    `best.json`, and `out` is the run folder if one was written.
    """

    model: nn.Module = field(repr=False)
    action_list: list[float]
    groups: list[dict[str, Any]] = field(repr=False)
    before: dict[str, Any]
    after: dict[str, Any]
    out: Path | None = None


def deliver(problem: Problem, widths: Sequence[int], recovered: Recovered, test: Data | None) -> Result:
    """Every figure of `after` is measured on the module that is returned. Only here is `test` read."""
    analysis = problem.analysis
    pruned = recovered.as_module(problem.model)
    models = [working_copy(problem.model), working_copy(pruned)]
    figures: list[dict[str, Any]] = [
        {cost: int(analysis.costs[cost](some)) for cost in ("macs", "params")} for some in (analysis.widths, widths)
    ]
    before, after = figures
    scores = [problem.exam.score(), problem.exam.score(models[1])]
    accuracies = [score.accuracy for score in scores]
    if problem.evaluate is not None:
        accuracies = [problem.original_metric, problem.measure(copy_module(pruned))]
    for row, score, accuracy in zip(figures, scores, accuracies, strict=True):
        row |= {"validation_accuracy": accuracy, "divergence": score.divergence}
    if test is not None and problem.exam.samples.y is not None:
        for row, model in zip(figures, models, strict=True):
            row["test_accuracy"] = measure_accuracy(model, test)
    larger = [size for size in LARGER_BATCHES if size * analysis.macs <= TIMED_MACS][:1]
    for batch in [_least_batch(models[0], problem), *larger]:
        times = measure_latencies(models, *as_arguments(problem.calibration.x, batch))
        for row, milliseconds in zip(figures, times, strict=True):
            row.setdefault("latencies", []).append(
                {"runtime": "torch", "threads": 1, "batch": batch, "ms": milliseconds}
            )
    groups = problem.pruner.plan(widths).describe(analysis.groups)
    return Result(pruned, problem.ratios(widths), groups, before, after)


def _least_batch(model: nn.Module, problem: Problem) -> int:
    try:
        run_example(model, as_arguments(problem.calibration.x, 1))
    except Exception:  # a `squeeze()` in forward takes a lone sample's axis away
        return 2
    return 1
