"""`amc train`."""

import sys
from typing import Any

import torch

from amc_env.base.copying import copy_module, working_copy
from amc_env.base.devices import find_device
from amc_env.base.files import atomic_write
from amc_env.base.progress import Progress
from amc_env.data.training_set import TrainingSet
from amc_env.errors import InputError
from amc_env.evaluation.metrics import measure_accuracy
from amc_env.tuning.loop import NonFiniteError
from amc_env.tuning.scratch import SupervisedTraining
from experiments.cli.command import fill
from experiments.train import Training
from models.data.datasets import NormalisedImages, load_splits
from models.data.preprocessing import Preprocessing
from models.loading.checkpoints import checkpoint_bytes
from models.loading.zoo import find_architecture


def run(given: dict[str, Any]) -> None:
    training = fill(Training, given)
    device = find_device(training.device)
    architecture = find_architecture(training.model)
    splits = load_splits(training.data)
    if splits.train.y is None or any(part.y is None for part in splits.present()):
        raise InputError(f"{training.data} lacks class labels: give every split a y with one class index per image")
    default = architecture.preprocessing
    preprocessing = Preprocessing(training.mean or default.mean, training.std or default.std)
    channels = splits.train.x.shape[1]
    preprocessing.check_channels(channels)
    training.out.parent.mkdir(parents=True, exist_ok=True)
    print(f"{training.model} on {len(splits.train.y):,} images, {preprocessing.describe(splits.train.x.dtype)}")

    torch.manual_seed(training.seed)
    model = architecture.build(channels, int(splits.train.y.max()) + 1)
    training_set, last_good = TrainingSet.of(NormalisedImages(splits.train, preprocessing), training.seed), None
    loop = SupervisedTraining(
        model, training_set, training.epochs, training.batch_size, training.seed, training.learning_rate, device
    )
    for epoch in range(1, training.epochs + 1):
        try:
            line = f"epoch {epoch}: loss {loop.run_epoch(epoch, Progress(not sys.stderr.isatty())):.4f}"
        except NonFiniteError as error:
            if last_good is not None:
                atomic_write(training.out, checkpoint_bytes(last_good, preprocessing))
            kept = f"; {training.out} has the previous epoch's weights" if last_good is not None else ""
            raise InputError(f"{error}{kept}: lower --learning-rate") from error
        last_good = copy_module(model).cpu()
        if splits.validation:
            accuracy = measure_accuracy(working_copy(model, device), NormalisedImages(splits.validation, preprocessing))
            line += f", validation accuracy {accuracy:.2%}"
        print(line, flush=True)
    atomic_write(training.out, checkpoint_bytes(model.cpu(), preprocessing))
    if splits.test:
        accuracy = measure_accuracy(working_copy(model, device), NormalisedImages(splits.test, preprocessing))
        print(f"test accuracy {accuracy:.2%}")
    print(f"wrote {training.out}")
