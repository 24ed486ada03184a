"""The network under distillation, with all that changes while it trains."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amc_env.base.copying import copy_module
from amc_env.base.devices import to_device
from amc_env.data.batch import as_tuple, at_least_two
from amc_env.data.samples import Samples
from amc_env.data.training_set import TrainingSet
from amc_env.deploy.weights import stored_state
from amc_env.settings import TuningSettings
from amc_env.sparsity import record
from amc_env.sparsity.growth import MaskSchedule
from amc_env.surgery.optimizer import move_optimizer_
from amc_env.surgery.plan import Selection
from amc_env.tuning.augmentation import Augmentation
from amc_env.tuning.distillation import (
    distillation_loss,
    float_outputs,
    relative_adam,
    set_training_mode_,
    trainable_copy,
)
from amc_env.tuning.gradual import CUTS, GradualPruning
from amc_env.tuning.loop import TrainingLoop


class Student(TrainingLoop):
    """It starts as `pruned` or, if the settings say gradual, as the `teacher`. `trial` is a batch to try layouts on."""

    warm_up = 0.05

    def __init__(
        self,
        pruned: nn.Module,
        teacher: nn.Module | None,
        training_set: TrainingSet,
        settings: TuningSettings,
        device: torch.device,
        trial: Samples,
        augmentation: Augmentation,
        gradual: GradualPruning | None,
    ) -> None:
        super().__init__(training_set, settings.epochs, settings.batch_size, settings.seed)
        self._device, self._augmentation, self.gradual = device, augmentation, gradual
        self._has_labels, self._is_bfloat16 = trial.y is not None, settings.precision == "bfloat16"
        self._teacher = None if teacher is None else trainable_copy(teacher, device)
        self.model = trainable_copy(teacher if teacher is not None and settings.gradual else pruned, device)
        self._layout = torch.channels_last
        if not self._works(trial):  # `view` refuses channels last
            self._layout = torch.contiguous_format
            self._is_bfloat16 = self._is_bfloat16 and self._works(trial)
        for network in (self.model, self._teacher or self.model):
            self._lay_out(network)
        self.optimizer = relative_adam(self.model, settings.learning_rate)
        record.set_record_(self.model, record.record_of(pruned))
        self._masks = MaskSchedule(self.model, pruned, settings.gradual)

    @property
    def is_final(self) -> bool:
        """Whether it is as small as the pruned network by now."""
        return self._masks.are_final and (self.gradual is None or self.gradual.cuts == CUTS)

    def loss(self, batch: Samples) -> Tensor:
        batch = replace(batch, x=self._augmentation(to_device(batch.x, self._device)))
        set_training_mode_(self.model, len(batch))
        if self._teacher is None:
            assert batch.y is not None
            return F.cross_entropy(self._outputs(self.model, batch)[0][: len(batch)], batch.y.to(self._device))
        with torch.no_grad():
            theirs = self._outputs(self._teacher, batch)
        return distillation_loss(self._outputs(self.model, batch), theirs, self._has_labels)

    def after_step(self, progress: float) -> None:
        self._masks.apply(progress)
        while self.gradual and self.gradual.is_due(progress):
            self._become(*self.gradual.cut(self.model, self._device))

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors = {f"now/{name}": tensor for name, tensor in stored_state(self.model).items()}
        for name, parameter in self.model.named_parameters():
            held = self.optimizer.state.get(parameter, {})
            tensors |= {f"adam/{name}/{key}": value.cpu().contiguous() for key, value in held.items()}
        tensors |= {f"threshold/{name}": value.cpu() for name, value in self._masks.thresholds.items()}
        cuts = {"cuts": self.gradual.cuts, "kept": self.gradual.kept} if self.gradual else {}
        return tensors, {"updates": self._masks.updates, **cuts}

    def restore(self, tensors: Mapping[str, Tensor], counts: Mapping[str, Any]) -> None:
        if self.gradual:
            self._become(*self.gradual.restore(self.model, counts["cuts"], counts["kept"]))
        self.model.load_state_dict(under("now", tensors), strict=False)
        for name, parameter in self.model.named_parameters():
            for key, value in under(f"adam/{name}", tensors).items():
                held = value.clone() if key == "step" else torch.empty_like(parameter).copy_(value)
                self.optimizer.state[parameter][key] = held
        self._masks.updates, self._masks.thresholds = (
            counts["updates"],
            to_device(under("threshold", tensors), self._device),
        )
        self._masks.read()

    def _become(self, narrower: nn.Module, selection: Selection) -> None:
        move_optimizer_(self.optimizer, self.model, self._lay_out(narrower), selection)
        self.model = narrower

    def _lay_out(self, model: nn.Module) -> nn.Module:
        for parameter in model.parameters():
            parameter.data = parameter.data.to(memory_format=self._layout) if parameter.ndim == 4 else parameter.data
        return model

    def _outputs(self, model: nn.Module, batch: Samples) -> list[Tensor]:
        arguments = [x.to(memory_format=self._layout) if x.ndim == 4 else x for x in at_least_two(as_tuple(batch.x))]
        if not self._is_bfloat16:
            return float_outputs(model(*arguments), len(arguments[0]))
        with torch.autocast(self._device.type, torch.bfloat16):
            return float_outputs(model(*arguments), len(arguments[0]))

    def _works(self, trial: Samples) -> bool:
        model, trial = self._lay_out(copy_module(self.model)), replace(trial, x=to_device(trial.x, self._device))
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.requires_grad_()
        try:
            with torch.enable_grad(), torch.random.fork_rng(devices=[]):
                self._outputs(model, trial)[0].sum().backward()
        except (RuntimeError, TypeError):
            return False
        return True


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")}
