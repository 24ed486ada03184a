"""Runs a fine-tuning: trains each epoch, and keeps the best one."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from amc_env.base.copying import copy_module
from amc_env.base.devices import num_threads
from amc_env.base.progress import Progress
from amc_env.data.fingerprints import digest_samples, digest_tensors, digest_weights, has_changed
from amc_env.deploy.weights import stored_state
from amc_env.errors import InputError, MetricError
from amc_env.evaluation.metrics import Score
from amc_env.sparsity.record import count_parameters
from amc_env.surgery.origin import state_shapes
from amc_env.tuning.checkpoint import TrainingCheckpoint, tensors_under
from amc_env.tuning.loop import NonFiniteError
from amc_env.tuning.preparation import TuningSetup
from amc_env.tuning.student import Student

INTERRUPTED = "interrupted"
# To detect changed training data on resuming, this many samples are hashed, and all the labels.
DIGESTED_SAMPLES = 512


@dataclass(frozen=True)
class TrainingResult:
    """`epochs` holds the rows of `epochs.jsonl`, where epoch 0 is the network before training.

    `model` has the weights of `best_epoch`. Gradual pruning chooses its own channels, so if `model` comes from it,
    `kept` has each group's channels as indices into the original. Otherwise `kept` is None. `stopped` is the reason why
    training ended early, if it did.
    """

    model: nn.Module
    epochs: list[dict[str, Any]]
    best_epoch: int
    kept: dict[str, list[int]] | None
    stopped: str | None


class Trainer:
    def __init__(self, setup: TuningSetup) -> None:
        self.setup = setup

    def score(self, model: nn.Module) -> Score:
        return self.setup.validation.score_module(model, self.setup.device)

    def checkpoint(self, folder: Path) -> TrainingCheckpoint:
        """The checkpoint in `folder`. Raises InputError if it was made with other weights, data, settings or code."""
        setup = self.setup
        labels = setup.training_set.labels() if setup.training_set.reader else None
        identity = {
            "weights": [digest_weights(model) for model in (setup.pruned, setup.teacher) if model is not None],
            **setup.settings.describe() | {"device": None, "precision": None},
            "data": [
                len(setup.training_set),
                digest_samples(setup.training_set.first(DIGESTED_SAMPLES), setup.validation.samples),
            ],
            "labels": [] if labels is None else [digest_tensors([labels])],
        }
        checkpoint = TrainingCheckpoint(folder, identity)
        if stored := checkpoint.read():
            first = stored[1]["epochs"][0]
            if has_changed(_metrics(first), lambda: _metrics(self._row(0, None, setup.pruned, True))):
                raise InputError(
                    f"the network's code, or the metric, is not what {folder} began with: give the same again, or a "
                    "new folder"
                )
        return checkpoint

    def run(self, progress: Progress, checkpoint: TrainingCheckpoint | None = None) -> TrainingResult:
        """Train, or resume after the checkpoint's last epoch with the precision and thread count that it stores."""
        setup = self.setup
        tensors, record = (checkpoint and checkpoint.read()) or ({}, {})
        now = {"precision": setup.settings.precision, "threads": torch.get_num_threads(), "optimizer": setup.optimizer}
        conditions = record.get("how", now | {"analysis": setup.version})
        settings, best = replace(setup.settings, precision=conditions["precision"]), tensors_under("best", tensors)
        with num_threads(conditions["threads"]):
            networks = setup.trained(setup.pruned), None if setup.teacher is None else setup.trained(setup.teacher)
            given = *networks, setup.training_set, settings, setup.device, setup.task, setup.inputs
            student = Student(*given, setup.augmentation, setup.gradual, setup.optimizer)
            epochs = record.get("epochs") or [self._row(0, None, setup.pruned, True)]
            if record:
                student.restore(tensors, record)
            if checkpoint:
                checkpoint.write_metrics(epochs)
            progress.say(f"Before fine-tuning: {_describe(epochs[0])}")
            try:
                student.after_step((len(epochs) - 1) / settings.epochs)
                while len(epochs) <= settings.epochs:
                    best, epochs = self._epoch(student, best, epochs, progress)
                    if checkpoint:
                        state, counts = student.state()
                        state |= {f"best/{name}": tensor for name, tensor in best.items()}
                        checkpoint.write(state, {"epochs": epochs, "how": conditions, **counts})
                stopped = None
            except (NonFiniteError, MetricError, KeyboardInterrupt) as error:
                stopped = str(error) or INTERRUPTED
        kept = setup.gradual.kept if setup.gradual and best else None
        return TrainingResult(copy_module(setup.pruned, best), epochs, _best(epochs)["epoch"], kept, stopped)

    def _epoch(
        self, student: Student, best: dict[str, Tensor], epochs: list[dict[str, Any]], progress: Progress
    ) -> tuple[dict[str, Tensor], list[dict[str, Any]]]:
        """Train and score one epoch. Returns the best weights so far, and `epochs` with the new row."""
        setup, loss = self.setup, student.run_epoch(len(epochs), progress)
        state = stored_state(student.model)
        is_final = student.is_final and (not setup.gradual or state_shapes(student.model) == state_shapes(setup.pruned))
        # Score the model as it would be returned, in the user's own dtype.
        row = self._row(len(epochs), loss, copy_module(setup.pruned, state) if is_final else student.model, is_final)
        epochs = [*epochs, row]
        progress.say(f"Epoch {row['epoch']}: {_describe(row)}" + ", the best so far" * (_best(epochs) is row))
        return state if _best(epochs) is row else best, epochs

    def _row(self, epoch: int, loss: float | None, model: nn.Module, is_final: bool) -> dict[str, Any]:
        score = self.score(model)
        metrics = {"accuracy": score.accuracy, "divergence": score.divergence, "params": count_parameters(model)}
        return {"epoch": epoch, "loss": loss, **metrics, "final_size": is_final}


def _best(epochs: list[dict[str, Any]]) -> dict[str, Any]:
    """The best epoch at the final size. A tie goes to the earliest, so only a better network replaces the input."""
    return max((row for row in epochs if row["final_size"]), key=lambda row: (row["accuracy"] or 0, -row["divergence"]))


def _metrics(row: dict[str, Any]) -> list[float]:
    return [row["accuracy"] or 0, row["divergence"]]


def _describe(row: dict[str, Any]) -> str:
    accuracy = "" if row["accuracy"] is None else f"validation score {row['accuracy']:.4f}, "
    return f"{accuracy}divergence {row['divergence']:.4f}" + ", not yet at its final size" * (not row["final_size"])
