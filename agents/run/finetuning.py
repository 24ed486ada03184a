"""Fine-tuning a run's network, and writing the result to a new run folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from agents.run.folder import write_result
from agents.run.layout import CONFIG, EPISODES, to_json
from agents.run.reading import Run
from agents.selection.result import Result
from amc_env.base.files import atomic_write
from amc_env.base.folders import check_unused, locked
from amc_env.base.progress import Progress
from amc_env.data.reading import Data
from amc_env.deploy.weights import stored_bytes
from amc_env.sparsity.record import count_parameters
from amc_env.tuning.checkpoint import STATE
from amc_env.tuning.trainer import INTERRUPTED, Trainer, TrainingResult


def finetune_run(
    run: Run,
    config: Mapping[str, Any],
    trainer: Trainer,
    original: nn.Module,
    test: Data | None,
    out: Path,
    resume: bool,
    progress: Progress,
) -> tuple[Result, TrainingResult]:
    """The search's log is copied to `out`, so that the new run can be exported and fine-tuned like any other."""
    assert run.best is not None
    with locked(out):
        if not resume:
            check_unused(out)
        checkpoint = trainer.checkpoint(out)
        atomic_write(out / CONFIG, to_json(config))
        atomic_write(out / EPISODES, (run.path / EPISODES).read_bytes())
        tuned = trainer.run(progress, checkpoint)
        progress.say("Measuring the result")
        best = _updated_best(run.best, trainer, tuned, original, test)
        write_result(out, config, best, run.episodes, tuned.model, original, trainer.setup.example)
        if tuned.stopped != INTERRUPTED:
            (out / STATE).unlink(missing_ok=True)
    return Result.of(tuned.model, best, out), tuned


def _updated_best(
    old: Mapping[str, Any], trainer: Trainer, tuned: TrainingResult, original: nn.Module, test: Data | None
) -> dict[str, Any]:
    """The content of the new `best.json`, from the `old` one.

    Fine-tuning changes no shapes, so the latencies are kept. The "floor" entry is removed if the weights changed,
    because the `--max-drop` guarantee was checked on the old weights.
    """
    chosen, before, after = tuned.epochs[tuned.best_epoch], dict(old["before"]), dict(old["after"])
    before["validation_accuracy"] = trainer.score(original).accuracy
    after |= {"validation_accuracy": chosen["accuracy"], "divergence": chosen["divergence"]}
    if "bytes" in after:  # only a sparse network's count can change. After --submodule, it leaves out the rest
        outside = sum(weight.numel() for weight in original.parameters()) - before["params"]
        after |= {"params": count_parameters(tuned.model) - outside, "bytes": stored_bytes(tuned.model)}
    for metrics, model in ((before, original), (after, tuned.model)):
        metrics.pop("test_accuracy", None)
        if test is not None and (validation := trainer.setup.validation).classes:
            metrics["test_accuracy"] = validation.accuracy_on(test, validation.prepare(model, trainer.setup.device))
        if metrics.pop("validation_perplexity", None):
            metrics.pop("test_perplexity", None)
            validation = trainer.setup.validation
            metrics |= validation.perplexities(validation.prepare(model, trainer.setup.device), test)
    if tuned.best_epoch:  # the record's scores are those of the old weights
        after.pop("distillation", None)
    groups = [group | ({"kept": tuned.kept[group["name"]]} if tuned.kept else {}) for group in old["groups"]]
    record = {"best_epoch": tuned.best_epoch, "stopped": tuned.stopped, "epochs": tuned.epochs}
    kept = {key: value for key, value in old.items() if key != "floor" or not tuned.best_epoch}
    changed = {"interrupted": tuned.stopped == INTERRUPTED, "before": before, "after": after, "groups": groups}
    return kept | changed | {"finetune": record}
