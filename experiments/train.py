"""Train a built-in network from scratch."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from amc_env.data import measure_accuracy
from amc_env.errors import InputError, check_whole_number
from amc_env.options import option
from amc_env.recovery.training import train_epochs
from experiments.command import Parser, fill, run_command
from models.checkpoints import write_checkpoint
from models.datasets import NormalisedImages, load_splits
from models.preprocessing import Preprocessing
from models.zoo import ARCHITECTURES, find_architecture


@dataclass(frozen=True)
class Training:
    model: str = option("one of " + ", ".join(ARCHITECTURES))
    data: Path = option("an .npz with x and y, or a folder with train.npz, val.npz, test.npz", type=Path)
    out: Path = option("the .safetensors file to write", type=Path)
    epochs: int = option("passes over the training images", 10)
    batch_size: int = option("images in a gradient step", 128)
    learning_rate: float = option("the peak of the one-cycle schedule", 0.1)
    mean: Sequence[float] | None = option("by default the network's own", None, type=float, nargs="+")
    std: Sequence[float] | None = option("by default the network's own", None, type=float, nargs="+")
    seed: int = option("seeds the weights, the order and the augmentation", 0)

    def __post_init__(self) -> None:
        check_whole_number("--epochs", self.epochs, 1)
        check_whole_number("--batch-size", self.batch_size, 1)
        check_whole_number("--seed", self.seed, 0)
        if not 0 < self.learning_rate < math.inf:
            raise InputError(f"--learning-rate is {self.learning_rate}: give a number above 0")
        if self.out.suffix != ".safetensors":
            raise InputError(f"--out is {self.out}: give a file name that ends in .safetensors")
        if self.out.exists():
            raise InputError(f"{self.out} exists and is never overwritten: remove it, or give another --out")


def main(arguments: Sequence[str] | None = None) -> None:
    training = fill(Training, Parser("train", __doc__, Training).given(arguments))
    architecture = find_architecture(training.model)
    splits = load_splits(training.data)
    if splits.train.y is None or any(part.y is None for part in splits.present()):
        raise InputError(f"{training.data} lacks class labels: give every split a y with one class index an image")
    default = architecture.preprocessing
    preprocessing = Preprocessing(training.mean or default.mean, training.std or default.std)
    channels = splits.train.x.shape[1]
    preprocessing.check_channels(channels)
    training.out.parent.mkdir(parents=True, exist_ok=True)
    print(f"{training.model} on {len(splits.train.y):,} images, scaled to [0, 1], {preprocessing}")

    torch.manual_seed(training.seed)
    model = architecture.build(channels, int(splits.train.y.max()) + 1)
    model.to(memory_format=torch.channels_last)
    images = NormalisedImages(splits.train, preprocessing)
    losses = train_epochs(
        model,
        images.__getitem__,
        len(images),
        epochs=training.epochs,
        batch_size=training.batch_size,
        learning_rate=training.learning_rate,
        seed=training.seed,
    )
    for epoch, loss in enumerate(losses, 1):
        line = f"epoch {epoch}: loss {loss:.4f}"
        if splits.validation:
            accuracy = measure_accuracy(model, NormalisedImages(splits.validation, preprocessing))
            line += f", validation accuracy {accuracy:.2%}"
        print(line, flush=True)
    write_checkpoint(training.out, model, preprocessing)
    if splits.test:
        print(f"test accuracy {measure_accuracy(model, NormalisedImages(splits.test, preprocessing)):.2%}")
    print(f"wrote {training.out}")


if __name__ == "__main__":
    sys.exit(run_command(main))
