"""From the winning plan to the network that the user gets, with its figures before and after."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from agents.selection.candidates import Final
from amc_env.base.copying import copy_module, working_copy
from amc_env.data.samples import Data, measure_accuracy
from amc_env.deploy.weights import stored_bytes
from amc_env.evaluation.evaluator import measure
from amc_env.latency.profiler import Profiler
from amc_env.problem.problem import Problem
from amc_env.settings import LatencySettings
from amc_env.sparsity.record import count_parameters
from amc_env.surgery.folded import FoldedNetwork

# With the default settings, latency is also timed at the largest of these batches that stays within this many MACs.
LARGER_BATCHES = (64, 16, 4)
TIMED_MACS = 10**10


@dataclass(frozen=True)
class Result:
    """`model` is the pruned network, an instance of the original's class.

    `action_list` has a preserve ratio for each of `groups`. `groups`, `before`, `after`, `dropped` and `floor` are
    as in `best.json`, and `out` is the run folder if one was written. A sweep gives its last budget's result, with
    all of them in `sweep`.
    """

    model: nn.Module = field(repr=False)
    action_list: list[float]
    groups: list[dict[str, Any]] = field(repr=False)
    before: dict[str, Any]
    after: dict[str, Any]
    out: Path | None = None
    dropped: list[str] = field(default_factory=list)
    floor: dict[str, Any] | None = None
    sweep: list["Result"] = field(default_factory=list, repr=False)

    @classmethod
    def of(cls, model: nn.Module, best: Mapping[str, Any], out: Path) -> "Result":
        figures = (best[key] for key in ("action_list", "groups", "before", "after"))
        return cls(model, *figures, out=out, dropped=best.get("dropped", []), floor=best.get("floor"))  # type: ignore[misc]


def deliver(problem: Problem, final: Final, test: Data | None) -> Result:
    """Every figure of `after` is measured on the module that is returned. Only here is `test` read."""
    analysis, pruned, widths = problem.analysis, final.winner, final.table[0].widths
    working = working_copy(pruned, problem.device)
    figures: list[dict[str, Any]] = [
        {cost: int(analysis.costs[cost](some)) for cost in ("macs", "params")} for some in (analysis.widths, widths)
    ]
    before, after = figures
    if analysis.pattern:
        before["bytes"] = stored_bytes(problem.model)
        after |= {"params": count_parameters(pruned), "bytes": stored_bytes(pruned)}
    scores = [problem.exam.score(), problem.exam.score(working)]
    accuracies = [score.accuracy for score in scores]
    if problem.evaluate is not None:
        accuracies = [problem.original_metric, measure(problem.evaluate, copy_module(pruned))]
    for row, score, accuracy in zip(figures, scores, accuracies, strict=True):
        row |= {"validation_accuracy": accuracy, "divergence": score.divergence}
    if test is not None and problem.exam.samples.y is not None:
        original = FoldedNetwork(analysis.program)
        before["test_accuracy"] = measure_accuracy(lambda *x: original(x), test)
        after["test_accuracy"] = measure_accuracy(working, test)
    before["latencies"], after["latencies"] = [], []
    for profiler in _stopwatches(problem):
        is_first = profiler is problem.profiler
        timing = (final.table[0].timing if is_first else None) or profiler.time(pruned, patient=False)
        before["latencies"].append({**profiler.conditions, "ms": timing.reference_ms})
        after["latencies"].append({**profiler.conditions, "ms": timing.ms, "spread": timing.spread})
    groups, dropped = problem.pruner.plan(widths).describe(analysis.groups, widths), analysis.dropped(widths)
    return Result(pruned, problem.ratios(widths), groups, before, after, dropped=[block.name for block in dropped])


def _stopwatches(problem: Problem) -> list[Profiler]:
    own = problem.profiler
    larger = [size for size in LARGER_BATCHES if size * problem.analysis.macs <= TIMED_MACS][:1]
    if own.conditions["runtime"] != "torch" or own.conditions["threads"] > 1 or problem.settings.latency_batch > 1:
        return [own]
    timed = problem.model, problem.calibration.x
    return [own, *(Profiler(*timed, LatencySettings(latency_batch=size), problem.device) for size in larger)]
