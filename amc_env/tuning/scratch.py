"""Trains a classifier from labels alone, with SGD and no teacher."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amc_env.data.batch import Batch
from amc_env.data.training_set import TrainingSet
from amc_env.tuning.augmentation import Augmentation
from amc_env.tuning.loop import TrainingLoop

WEIGHT_DECAY = 5e-4
AUGMENTATION = Augmentation(shift=1 / 16, mirror=True)


class SupervisedTraining(TrainingLoop):
    """Trains `model` in place, as an optimizer does. The constructor moves it to `device` and sets training mode."""

    warm_up = 0.2

    def __init__(
        self,
        model: nn.Module,
        training_set: TrainingSet,
        epochs: int,
        batch_size: int,
        seed: int,
        rate: float,
        device: torch.device,
    ) -> None:
        super().__init__(training_set, epochs, batch_size, seed)
        self._model, self._device = model.train().to(device, memory_format=torch.channels_last), device  # type: ignore[call-overload]
        group = {"params": list(model.parameters()), "peak": rate}
        self.optimizer = torch.optim.SGD([group], momentum=0.9, nesterov=True, weight_decay=WEIGHT_DECAY)

    def loss(self, batch: Batch) -> Tensor:
        (images,) = AUGMENTATION(batch.to(self._device)).args
        return F.cross_entropy(self._model(images.to(memory_format=torch.channels_last)), batch.target.to(self._device))
