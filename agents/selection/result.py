"""`Result`: the network that a search returns, with its metrics before and after pruning."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from agents.selection.candidates import Candidates
from amc_env.data.reading import Data
from amc_env.deploy.weights import stored_bytes
from amc_env.evaluation.language import LanguageModel
from amc_env.latency.profiler import Profiler
from amc_env.problem.setup import Setup, timed_part
from amc_env.recovery.recovered import layers_not_refitted
from amc_env.settings import LatencySettings
from amc_env.sparsity.record import count_parameters, record_of
from amc_env.surgery.plan import Plan

# With the default settings, latency is also timed at the largest of these batch sizes that takes at most `TIMED_MACS`.
LARGER_BATCHES = (64, 16, 4)
TIMED_MACS = 10**10


@dataclass(frozen=True)
class Result:
    """`model` is the pruned network, an instance of the original's class.

    `action_list` has a preserve ratio for each of `groups`. `groups`, `before`, `after`, `dropped` and `floor` are
    as in `best.json`, and `out` is the run folder if one was written. A sweep returns its last budget's result, with
    all results in `sweep`. `parts` names the submodules that were pruned, and is empty if the whole network was.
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
    parts: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, model: nn.Module, best: Mapping[str, Any], out: Path) -> "Result":
        """From the content of a run's `best.json`."""
        stored = {key: best[key] for key in ("action_list", "groups", "before", "after")}
        return cls(
            model,
            **stored,
            out=out,
            dropped=best.get("dropped", []),
            floor=best.get("floor"),
            parts=best.get("parts", []),
        )


def build_result(setup: Setup, candidates: Candidates, plan: Plan, test: Data | None) -> Result:
    """Measure the original and the best candidate, whose plan is `plan`. Nothing else in a search scores `test`."""
    analysis, validation, pruned, best = setup.analysis, setup.splits.validation, candidates.model, candidates.best
    before: dict[str, Any] = {"macs": analysis.macs, "params": analysis.params}
    after: dict[str, Any] = {name: int(cost(best.levels)) for name, cost in analysis.costs.items()}
    if record_of(pruned):
        outside = sum(map(Tensor.numel, setup.model.parameters())) - analysis.params
        before["bytes"] = stored_bytes(setup.model)
        after |= {"params": count_parameters(pruned) - outside, "bytes": stored_bytes(pruned)}

    original, score = validation.score_predictions(validation.reference), validation.score_module(pruned, setup.device)
    accuracy = setup.original_metric if setup.user_metric else original.accuracy
    before |= {"validation_accuracy": accuracy, "divergence": original.divergence}
    after |= {"validation_accuracy": score.accuracy, "divergence": score.divergence}
    if candidates.distillation:
        after["distillation"] = candidates.distillation
    if setup.settings.recovery != "none" and (skipped := layers_not_refitted(candidates.recovered.network)):
        after["not_refitted"] = skipped
    if test is not None and validation.classes:
        before["test_accuracy"] = validation.accuracy_on(test, setup.original_network())
        after["test_accuracy"] = validation.accuracy_on(test, validation.prepare(pruned, setup.device))
    if isinstance(validation.task, LanguageModel):
        before |= validation.perplexities(setup.original_network(), test)
        after |= validation.perplexities(validation.prepare(pruned, setup.device), test)

    before["latencies"], after["latencies"] = [], []
    for profiler in _profilers(setup):
        timing = (best.timing if profiler is setup.profiler else None) or profiler.time(pruned, until_stable=False)
        before["latencies"].append({**profiler.conditions, "ms": timing.reference_ms})
        after["latencies"].append({**profiler.conditions, "ms": timing.ms, "spread": timing.spread})
    groups, dropped = analysis.describe(best.levels, plan), [block.name for block in plan.dropped]
    return Result(
        pruned, analysis.action_list(best.levels), groups, before, after, dropped=dropped, parts=list(analysis.parts)
    )


def _profilers(setup: Setup) -> list[Profiler]:
    conditions = setup.profiler.conditions
    if conditions["runtime"] != "torch" or conditions["threads"] > 1 or setup.settings.latency_batch > 1:
        return [setup.profiler]
    larger = [size for size in LARGER_BATCHES if size * setup.analysis.macs <= TIMED_MACS][:1]
    settings = [LatencySettings(latency_batch=size) for size in larger]
    timed, inputs = timed_part(setup.analysis, setup.example, setup.calibration)
    return [setup.profiler, *(Profiler(setup.model, inputs, each, setup.device, timed) for each in settings)]
