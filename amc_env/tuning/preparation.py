"""`TuningSetup`: a fine-tuning's networks and data once they are checked."""

import warnings
from dataclasses import replace

import torch
from torch import Tensor, nn

from amc_env.analysis.analyze import analyze_within
from amc_env.base.copying import copy_module
from amc_env.base.devices import CPU, find_device, has_fast_bfloat16
from amc_env.base.outputs import output_tensors, put_first_
from amc_env.base.versions import FIRST_ANALYSIS
from amc_env.data.batch import Batch
from amc_env.data.reading import Data, read
from amc_env.data.samples import draw
from amc_env.data.sizes import at_usual_size, check_structure
from amc_env.data.training_set import TrainingSet
from amc_env.errors import InputError, UnusedLabelsWarning
from amc_env.evaluation.evaluation_set import EvaluationSet
from amc_env.evaluation.language import vocabulary_sizes
from amc_env.evaluation.metrics import Metric, check_labels
from amc_env.evaluation.output_layout import find_outputs
from amc_env.evaluation.task import NO_FLOATS, Task
from amc_env.graph.export import example_batch, run_checked, run_example
from amc_env.parts.choosing import EXAMPLES
from amc_env.parts.scope import Scope
from amc_env.parts.wiring import Parts
from amc_env.settings import RecoverySettings, TuningSettings
from amc_env.sparsity.record import ATTRIBUTE as SPARSITY_ATTRIBUTE
from amc_env.sparsity.record import record_of, with_masks_as_sparsity
from amc_env.surgery.dry_run import check_runs_on
from amc_env.surgery.origin import state_shapes
from amc_env.tuning.augmentation import choose_augmentation
from amc_env.tuning.gradual import GradualPruning
from amc_env.tuning.learning_rate import USUAL_RATE, default_learning_rate

WHOLE = Scope()


class TuningSetup:
    """The constructor checks all inputs, so that bad input is refused before any training.

    `example` is a few samples of the user's data, and `inputs` two samples as the trained modules take them. The two
    differ in form if only parts are trained.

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
        self.optimizer, self.pruned, self.teacher = optimizer, with_masks_as_sparsity(pruned), teacher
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
        self.inputs, self.example = at_usual_size(self.training_set.first(2)), at_usual_size(samples[:EXAMPLES])
        check_structure(samples, self.inputs, "the validation data's")
        self._check_runs(scope)
        if settings.learning_rate is None:  # the first release had one default, with which its fine-tunings resume
            is_first, whole = scope.version == FIRST_ANALYSIS, scope.whole(original)
            rate = USUAL_RATE if is_first else default_learning_rate(whole, example_batch(self.inputs))
            self.settings = replace(settings, learning_rate=rate)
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
        given = evaluate, False, by_channel, layout, vocabulary_sizes(original)
        built = EvaluationSet.build(reference, samples, settings.batch_size, *given)
        self.validation = replace(built, prepare=prepare).to(device)
        self._check_output_shapes()
        self.task = self._training_task(samples.target)
        self.augmentation = choose_augmentation(settings.augment, reference, self.validation, teacher is not None)
        self.gradual = self._check_gradual() if settings.gradual else None

    def trained(self, model: nn.Module) -> nn.Module:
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
        self.training_set, self.inputs = TrainingSet(inputs, torch.arange(len(inputs))), at_usual_size(inputs[:2])
        return self._scope.inputs(teacher, samples).without_target()

    def _check_runs(self, scope: Scope) -> None:
        for name, model in (("network", self.pruned), ("teacher", self.teacher)):
            if model is not None:
                run_checked(scope.whole(model), example_batch(self.inputs), name)
                if self.device != CPU:
                    check_runs_on(self.device, model, self.inputs)

    def _check_output_shapes(self) -> None:
        networks = (self.validation.prepare(model, CPU) for model in (self.pruned, self.teacher) if model is not None)
        outputs = [output_tensors(run_example(network, example_batch(self.inputs))) for network in networks]
        shapes = [[x.shape for x in tensors if x.is_floating_point() and x.ndim] for tensors in outputs]
        if shapes[0] != shapes[-1]:
            raise InputError("the teacher's and the network's output shapes differ: give the original as the teacher")

    def _training_task(self, held_out: Tensor | None) -> Task:
        """Classification if both splits have labels that fit the network's outputs, else the general task."""
        classes = self.validation.classes
        if held_out is not None and not classes and self.validation.reference[0].shape[1] > 1:
            self._warn_of_unused_labels(held_out)
        if classes and self.inputs.target is not None:
            if (labels := self.training_set.labels()) is not None:
                check_labels(labels, classes)
            return self.validation.task
        if self.teacher is None:
            raise InputError("there is nothing to learn from: give teacher=, or data with the network's class labels")
        return Task(layout=self.validation.task.layout) if classes else self.validation.task

    def _warn_of_unused_labels(self, labels: Tensor) -> None:
        """Out-of-range labels are an error without a teacher. With one, only warn: the outputs may be embeddings."""
        try:
            check_labels(labels, self.validation.reference[0].shape[1])
        except InputError as error:
            if self.teacher is None:
                raise
            warnings.warn(f"the labels are ignored, because {error}", UnusedLabelsWarning, stacklevel=1)

    def _check_gradual(self) -> GradualPruning | None:
        """The schedule of cuts, or None for a sparse network, whose masks are tightened by `MaskSchedule` instead."""
        if self._scope.output is not None:
            raise InputError("gradual pruning cannot be combined with a chosen output: leave gradual out")
        if self.teacher is None:
            raise InputError("gradual pruning starts from the original network: give it as teacher=")
        if record_of(self.pruned) and state_shapes(self.teacher) == state_shapes(self.pruned):
            return None
        if record_of(self.pruned):
            raise InputError("the network is both narrower and sparser than its teacher: leave gradual out")
        return GradualPruning(self.teacher, self.pruned, self.training_set.first(RecoverySettings.calibration_images))
