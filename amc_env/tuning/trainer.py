"""Runs a fine-tuning: checks the inputs, trains each epoch, and keeps the best one."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from amc_env.analysis.analyze import analyze_within
from amc_env.base.copying import copy_module
from amc_env.base.devices import CPU, find_device, has_fast_bfloat16, num_threads
from amc_env.base.outputs import output_tensors, put_first_
from amc_env.base.progress import Progress
from amc_env.base.versions import FIRST_ANALYSIS
from amc_env.data.batch import Batch
from amc_env.data.fingerprints import digest_samples, digest_tensors, digest_weights, has_changed
from amc_env.data.reading import Data, read
from amc_env.data.samples import draw
from amc_env.data.sizes import at_usual_size, check_structure
from amc_env.data.training_set import TrainingSet
from amc_env.deploy.weights import stored_state
from amc_env.errors import InputError, MetricError, UnusedLabelsWarning, first_line
from amc_env.evaluation.evaluation_set import EvaluationSet
from amc_env.evaluation.metrics import Metric, Score, check_labels
from amc_env.evaluation.output_layout import find_outputs
from amc_env.evaluation.task import NO_FLOATS, Task
from amc_env.graph.export import example_batch, failing_line, run_example
from amc_env.parts.choosing import EXAMPLES
from amc_env.parts.scope import Scope
from amc_env.parts.wiring import Parts
from amc_env.settings import RecoverySettings, TuningSettings
from amc_env.sparsity.record import ATTRIBUTE as SPARSITY_ATTRIBUTE
from amc_env.sparsity.record import count_parameters, record_of, with_masks_as_sparsity
from amc_env.surgery.dry_run import check_runs_on
from amc_env.surgery.origin import state_shapes
from amc_env.tuning.augmentation import choose_augmentation
from amc_env.tuning.checkpoint import TrainingCheckpoint, tensors_under
from amc_env.tuning.gradual import GradualPruning
from amc_env.tuning.loop import NonFiniteError
from amc_env.tuning.student import Student

INTERRUPTED = "interrupted"
WHOLE = Scope()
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
    """The constructor checks all inputs, so that bad input is refused before any training.

    `optimizer` is "adam" only to resume a fine-tuning that began with it. That also keeps its loss and its divergence.
    """

    def __init__(
        self,
        pruned: nn.Module,
        data: Data,
        teacher: nn.Module | None,
        settings: TuningSettings,
        validation: Data | None = None,
        evaluate: Metric | None = None,
        optimizer: str = "muon",
        scope: Scope = WHOLE,
        divergence: str = "channel",
    ) -> None:
        self._optimizer, self._pruned, self._teacher = optimizer, with_masks_as_sparsity(pruned), teacher
        self.device = device = find_device(settings.device)
        if settings.precision == "auto":
            settings = replace(settings, precision="bfloat16" if has_fast_bfloat16(device) else "float32")
        original = pruned if teacher is None else teacher
        self.settings, self.version = settings, scope.version
        self.training_set = TrainingSet.of(read(data, original, scope.version), settings.seed)
        if validation is None:
            self.training_set, samples = self.training_set.hold_out(settings.validation_images)
        else:
            samples = draw(read(validation, original, scope.version), settings.validation_images, settings.seed)
        self._example, self.example = at_usual_size(self.training_set.first(2)), at_usual_size(samples[:EXAMPLES])
        check_structure(samples, self._example, "the validation data's")
        self._check_runs(scope)
        layout = (
            None
            if scope.version == FIRST_ANALYSIS
            else find_outputs(scope.whole(original), samples, scope.output is not None)
        )
        self._scope, prepare = scope, scope.whole
        if layout == () and teacher is not None:
            samples = self._restrict_to_parts(teacher, samples)
            prepare = self._scope.only_parts
            layout = find_outputs(prepare(teacher), samples)
        reference, by_channel = prepare(original, device), optimizer == "muon" and divergence == "channel"
        built = EvaluationSet.build(reference, samples, settings.batch_size, evaluate, False, by_channel, layout)
        self.validation = replace(built, prepare=prepare).to(device)
        self._check_output_shapes()
        self._task = self._training_task(samples.target)
        self.augmentation = choose_augmentation(settings.augment, reference, self.validation, teacher is not None)
        self._gradual = self._check_gradual() if settings.gradual else None

    def score(self, model: nn.Module) -> Score:
        return self.validation.score_module(model, self.device)

    def checkpoint(self, folder: Path) -> TrainingCheckpoint:
        """The checkpoint in `folder`. Raises InputError if it was made with other weights, data, settings or code."""
        labels = self.training_set.labels()
        identity = {
            "weights": [digest_weights(model) for model in (self._pruned, self._teacher) if model is not None],
            **self.settings.describe() | {"device": None, "precision": None},
            "data": [
                len(self.training_set),
                digest_samples(self.training_set.first(DIGESTED_SAMPLES), self.validation.samples),
            ],
            "labels": [] if labels is None else [digest_tensors([labels])],
        }
        checkpoint = TrainingCheckpoint(folder, identity)
        if stored := checkpoint.read():
            first = stored[1]["epochs"][0]
            if has_changed(_metrics(first), lambda: _metrics(self._row(0, None, self._pruned, True))):
                raise InputError(
                    f"the network's code, or the metric, is not what {folder} began with: give the same again, or a "
                    "new folder"
                )
        return checkpoint

    def run(self, progress: Progress, checkpoint: TrainingCheckpoint | None = None) -> TrainingResult:
        """Train, or resume after the checkpoint's last epoch with the precision and thread count that it stores."""
        tensors, record = (checkpoint and checkpoint.read()) or ({}, {})
        now = {"precision": self.settings.precision, "threads": torch.get_num_threads(), "optimizer": self._optimizer}
        conditions = record.get("how", now | {"analysis": self.version})
        settings, best = replace(self.settings, precision=conditions["precision"]), tensors_under("best", tensors)
        with num_threads(conditions["threads"]):
            networks = self._trained(self._pruned), None if self._teacher is None else self._trained(self._teacher)
            given = *networks, self.training_set, settings, self.device, self._task, self._example
            student = Student(*given, self.augmentation, self._gradual, self._optimizer)
            epochs = record.get("epochs") or [self._row(0, None, self._pruned, True)]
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
        kept = self._gradual.kept if self._gradual and best else None
        return TrainingResult(copy_module(self._pruned, best), epochs, _best(epochs)["epoch"], kept, stopped)

    def _epoch(
        self, student: Student, best: dict[str, Tensor], epochs: list[dict[str, Any]], progress: Progress
    ) -> tuple[dict[str, Tensor], list[dict[str, Any]]]:
        """Train and score one epoch. Returns the best weights so far, and `epochs` with the new row."""
        loss = student.run_epoch(len(epochs), progress)
        state = stored_state(student.model)
        is_final = student.is_final and (not self._gradual or state_shapes(student.model) == state_shapes(self._pruned))
        # Score the model as it would be returned, in the user's own dtype.
        row = self._row(len(epochs), loss, copy_module(self._pruned, state) if is_final else student.model, is_final)
        epochs = [*epochs, row]
        progress.say(f"Epoch {row['epoch']}: {_describe(row)}" + ", the best so far" * (_best(epochs) is row))
        return state if _best(epochs) is row else best, epochs

    def _row(self, epoch: int, loss: float | None, model: nn.Module, is_final: bool) -> dict[str, Any]:
        score = self.score(model)
        metrics = {"accuracy": score.accuracy, "divergence": score.divergence, "params": count_parameters(model)}
        return {"epoch": epoch, "loss": loss, **metrics, "final_size": is_final}

    def _trained(self, model: nn.Module) -> nn.Module:
        """What is trained of `model`: its parts, or all of it. Its tensors keep their names."""
        if self._scope.wiring is None:
            return model if self._scope.output is None else put_first_(copy_module(model), self._scope.output)
        parts = Parts(model, self._scope.wiring)
        if sparsity := record_of(model):
            vars(parts)[SPARSITY_ATTRIBUTE] = sparsity
        return parts

    def _restrict_to_parts(self, teacher: nn.Module, samples: Batch) -> Batch:
        """For a network with no outputs to compare, as a detector. Returns the parts' inputs for `samples`."""
        self._scope = analyze_within(self._scope, teacher, self.example).scope
        if self._scope.wiring is None:
            raise InputError(NO_FLOATS)
        if self.settings.gradual:
            raise InputError(
                "only parts of this network can be trained, so it cannot be pruned gradually: leave that out"
            )
        inputs = self._scope.inputs(teacher, self.training_set.first(len(self.training_set))).without_target()
        self.training_set, self._example = TrainingSet(inputs, torch.arange(len(inputs))), at_usual_size(inputs[:2])
        return self._scope.inputs(teacher, samples).without_target()

    def _check_runs(self, scope: Scope) -> None:
        for name, model in (("network", self._pruned), ("teacher", self._teacher)):
            if model is not None:
                working = scope.whole(model)
                try:
                    run_example(working, example_batch(self._example))
                except InputError:
                    raise
                except Exception as error:  # the user's forward can raise anything
                    raise InputError(
                        f"the {name} fails on the data{failing_line(error)} ({first_line(error)[:160]}): "
                        "give samples with the shape and type that it was trained on"
                    ) from error
                if self.device != CPU:
                    check_runs_on(self.device, model, self._example)

    def _check_output_shapes(self) -> None:
        networks = (self.validation.prepare(model, CPU) for model in (self._pruned, self._teacher) if model is not None)
        outputs = [output_tensors(run_example(network, example_batch(self._example))) for network in networks]
        shapes = [[x.shape for x in tensors if x.is_floating_point() and x.ndim] for tensors in outputs]
        if shapes[0] != shapes[-1]:
            raise InputError("the teacher's and the network's output shapes differ: give the original as the teacher")

    def _training_task(self, held_out: Tensor | None) -> Task:
        """Classification if both splits have labels that fit the network's outputs, else the general task."""
        classes = self.validation.classes
        if held_out is not None and not classes and self.validation.reference[0].shape[1] > 1:
            self._warn_of_unused_labels(held_out)
        if classes and self._example.target is not None:
            if (labels := self.training_set.labels()) is not None:
                check_labels(labels, classes)
            return self.validation.task
        if self._teacher is None:
            raise InputError("there is nothing to learn from: give teacher=, or data with the network's class labels")
        return Task(layout=self.validation.task.layout) if classes else self.validation.task

    def _warn_of_unused_labels(self, labels: Tensor) -> None:
        """Out-of-range labels are an error without a teacher. With one, only warn: the outputs may be embeddings."""
        try:
            check_labels(labels, self.validation.reference[0].shape[1])
        except InputError as error:
            if self._teacher is None:
                raise
            warnings.warn(f"the labels are ignored, because {error}", UnusedLabelsWarning, stacklevel=1)

    def _check_gradual(self) -> GradualPruning | None:
        """The schedule of cuts, or None for a sparse network, whose masks are tightened by `MaskSchedule` instead."""
        if self._scope.output is not None:
            raise InputError("gradual pruning cannot be combined with a chosen output: leave gradual out")
        if self._teacher is None:
            raise InputError("gradual pruning starts from the original network: give it as teacher=")
        if record_of(self._pruned) and state_shapes(self._teacher) == state_shapes(self._pruned):
            return None
        if record_of(self._pruned):
            raise InputError("the network is both narrower and sparser than its teacher: leave gradual out")
        return GradualPruning(self._teacher, self._pruned, self.training_set.first(RecoverySettings.calibration_images))


def _best(epochs: list[dict[str, Any]]) -> dict[str, Any]:
    """The best epoch at the final size. A tie goes to the earliest, so only a better network replaces the input."""
    return max((row for row in epochs if row["final_size"]), key=lambda row: (row["accuracy"] or 0, -row["divergence"]))


def _metrics(row: dict[str, Any]) -> list[float]:
    return [row["accuracy"] or 0, row["divergence"]]


def _describe(row: dict[str, Any]) -> str:
    accuracy = "" if row["accuracy"] is None else f"validation score {row['accuracy']:.4f}, "
    return f"{accuracy}divergence {row['divergence']:.4f}" + ", not yet at its final size" * (not row["final_size"])
