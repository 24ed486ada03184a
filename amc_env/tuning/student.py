"""The student: the network being fine-tuned, with its optimizer, masks and gradual pruning."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amc_env.base.copying import copy_module
from amc_env.base.devices import to_device
from amc_env.data.batch import Batch
from amc_env.data.training_set import TrainingSet
from amc_env.deploy.weights import stored_state
from amc_env.evaluation.language import LanguageModel
from amc_env.evaluation.task import Task
from amc_env.settings import TuningSettings
from amc_env.sparsity import record
from amc_env.sparsity.growth import MaskSchedule
from amc_env.surgery.optimizer import move_optimizer_
from amc_env.surgery.plan import Selection
from amc_env.tuning.augmentation import Augmentation
from amc_env.tuning.checkpoint import optimizer_state, restore_optimizer_, tensors_under
from amc_env.tuning.gradual import CUTS, GradualPruning
from amc_env.tuning.loop import TrainingLoop
from amc_env.tuning.module_features import last_feature_module, recorded_outputs, regression_error
from amc_env.tuning.narrow_convolutions import SafeNarrowConvolutions
from amc_env.tuning.trainable import relative_optimizer, set_training_mode_, trainable_copy, unfreeze_


class Student(TrainingLoop):
    """`model` starts as a copy of `pruned`, or of `teacher` under `--gradual`.

    `example` is used to test whether the network can train in the channels-last layout and in bfloat16. The
    `optimizer` "muon" comes with a loss on the last feature map and a linear decay, and "adam" with neither.
    """

    warm_up = 0.05

    def __init__(
        self,
        pruned: nn.Module,
        teacher: nn.Module | None,
        training_set: TrainingSet,
        settings: TuningSettings,
        device: torch.device,
        task: Task,
        example: Batch,
        augmentation: Augmentation,
        gradual: GradualPruning | None,
        optimizer: str,
    ) -> None:
        super().__init__(training_set, settings.epochs, settings.batch_size, settings.seed)
        self._device, self._augmentation, self.gradual = device, augmentation, gradual
        self._task, self._is_bfloat16 = task, settings.precision == "bfloat16"
        if isinstance(task, LanguageModel):
            self._micro_batch = min(self._micro_batch, task.max_batch)
        self._teacher = None if teacher is None else trainable_copy(teacher, device)
        self.model = trainable_copy(teacher if teacher is not None and settings.gradual else pruned, device)
        self._layout = torch.channels_last
        if not self._can_train_on(example):  # `view` fails on channels-last tensors
            self._layout = torch.contiguous_format
            self._is_bfloat16 = self._is_bfloat16 and self._can_train_on(example)
        for network in (self.model, self._teacher or self.model):
            self._set_layout_(network)
        record.set_record_(self.model, record.record_of(pruned))
        assert settings.learning_rate is not None
        self.optimizer = relative_optimizer(unfreeze_(self.model), settings.learning_rate, optimizer)
        self.decays_linearly, self._feature = optimizer == "muon", None
        if self._teacher is not None and optimizer == "muon":
            small, inputs = trainable_copy(pruned, device), example.to(device)
            self._feature = last_feature_module(small, self._teacher, lambda model: self._outputs(model, inputs))
        self._masks = MaskSchedule(self.model, pruned, settings.gradual)

    @property
    def is_final(self) -> bool:
        """Whether gradual pruning has finished, so that `model` has the size of the pruned network."""
        return self._masks.are_final and (self.gradual is None or self.gradual.cuts == CUTS)

    def loss(self, batch: Batch) -> Tensor:
        batch = self._augmentation(batch.to(self._device))
        set_training_mode_(self.model, len(batch))
        if self._teacher is None:
            return F.cross_entropy(self._outputs(self.model, batch)[0][: len(batch)], batch.target.to(self._device))
        masks = batch.at_least_two().valid()
        with torch.no_grad(), recorded_outputs(self._teacher, self._feature) as theirs:
            targets = self._outputs(self._teacher, batch)
        with recorded_outputs(self.model, self._feature) as ours:
            loss = self._task.distillation_loss(self._outputs(self.model, batch), targets, masks)
        return loss + regression_error(ours[-1], theirs[-1], masks) if ours and theirs else loss

    def after_step(self, progress: float) -> None:
        self._masks.apply(progress)
        while self.gradual and self.gradual.is_due(progress):
            self._switch_to_(*self.gradual.cut(self.model, self._device))

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and the JSON counters that `restore` needs to resume."""
        tensors = {f"now/{name}": tensor for name, tensor in stored_state(self.model).items()}
        tensors |= optimizer_state(self.optimizer, self.model.named_parameters())
        tensors |= {f"threshold/{name}": value.cpu() for name, value in self._masks.thresholds.items()}
        cuts = {"cuts": self.gradual.cuts, "kept": self.gradual.kept} if self.gradual else {}
        return tensors, {"updates": self._masks.updates, **cuts}

    def restore(self, tensors: Mapping[str, Tensor], counts: Mapping[str, Any]) -> None:
        if self.gradual:
            self._switch_to_(*self.gradual.restore(self.model, counts["cuts"], counts["kept"]))
        state = self.model.state_dict()  # it carries the modules' versions, without which some refuse to load
        state.update(tensors_under("now", tensors))
        self.model.load_state_dict(state, strict=False)
        restore_optimizer_(self.optimizer, self.model.named_parameters(), tensors)
        self._masks.updates, self._masks.thresholds = (
            counts["updates"],
            to_device(tensors_under("threshold", tensors), self._device),
        )
        self._masks.read_masks_from_zeros()

    def _switch_to_(self, narrower: nn.Module, selection: Selection) -> None:
        move_optimizer_(self.optimizer, self.model, self._set_layout_(narrower), selection)
        self.model = narrower

    def _set_layout_(self, model: nn.Module) -> nn.Module:
        for parameter in model.parameters():
            parameter.data = parameter.data.to(memory_format=self._layout) if parameter.ndim == 4 else parameter.data
        return model

    def _outputs(self, model: nn.Module, batch: Batch) -> list[Tensor]:
        inputs = batch.at_least_two().map(lambda x: x.to(memory_format=self._layout) if x.ndim == 4 else x)
        with torch.autocast(self._device.type, torch.bfloat16) if self._is_bfloat16 else nullcontext():
            return [output.float() for output in self._task.outputs(inputs.feed(model), len(inputs))]

    def _can_train_on(self, example: Batch) -> bool:
        model, example = unfreeze_(self._set_layout_(copy_module(self.model))), example.to(self._device)
        try:
            with torch.enable_grad(), torch.random.fork_rng(devices=[]), SafeNarrowConvolutions():
                self._outputs(model, example)[0].sum().backward()
        except (RuntimeError, TypeError):
            return False
        return True
