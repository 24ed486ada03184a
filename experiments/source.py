"""From flags to a trained network and its data."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from amc_env.errors import InputError, check_whole_number
from amc_env.options import option
from amc_env.scoring import check_labels
from models.checkpoints import read_checkpoint
from models.datasets import Images, NormalisedImages, load_splits
from models.preprocessing import Preprocessing
from models.zoo import ARCHITECTURES, find_architecture


@dataclass(frozen=True)
class Source:
    model: str = option("one of " + ", ".join(ARCHITECTURES))
    weights: Path | None = option("a state dict, training checkpoint or .safetensors file", None, type=Path)
    data: Path | None = option(
        "an .npz with x and y, or a folder with train.npz and perhaps val.npz and test.npz", None, type=Path
    )
    mean: Sequence[float] | None = option(
        "subtracted from images scaled to [0, 1] (default: what travels with the weights)",
        None,
        type=float,
        nargs="+",
    )
    std: Sequence[float] | None = option("the images are then divided by it", None, type=float, nargs="+")
    num_classes: int | None = option("(default: read from the weights)", None, type=int, metavar="N")

    def __post_init__(self) -> None:
        if self.num_classes is not None:
            check_whole_number("--num-classes", self.num_classes, 2)


@dataclass(frozen=True)
class Loaded:
    source: Source
    model: nn.Module
    preprocessing: Preprocessing
    train: NormalisedImages
    validation: NormalisedImages | None
    test: NormalisedImages | None

    def describe(self) -> dict[str, Any]:
        """The flags that load the same again, from any folder."""
        source = self.source
        return {
            "model": source.model,
            "weights": source.weights and str(Path(source.weights).resolve()),
            "data": source.data and str(Path(source.data).resolve()),
            "mean": list(self.preprocessing.mean),
            "std": list(self.preprocessing.std),
            "num_classes": source.num_classes,
        }


def load(source: Source) -> Loaded:
    architecture = find_architecture(source.model)
    weights, data = source.weights or architecture.weights, source.data or architecture.data
    if weights is None:
        raise InputError(f"{source.model} ships without weights: give --weights, or make some with `amc train`")
    if data is None:
        raise InputError(f"{source.model} ships without data: give --data an .npz file or a folder with train.npz")
    checkpoint = read_checkpoint(Path(weights))
    model = architecture.load(checkpoint, source.num_classes)
    splits = load_splits(Path(data))
    channels, expected = splits.train.x.shape[1], architecture.in_channels(checkpoint)
    if channels != expected:
        raise InputError(
            f"the images in {data} have {channels} channel(s) and the network takes {expected}: "
            "give the data that it was trained for"
        )
    for part in splits.present():
        check_labels(part.y, architecture.classes(checkpoint))
    default = checkpoint.preprocessing or architecture.preprocessing
    preprocessing = Preprocessing(source.mean or default.mean, source.std or default.std)
    preprocessing.check_channels(channels)

    def normalised(images: Images | None) -> NormalisedImages | None:
        return None if images is None else NormalisedImages(images, preprocessing)

    train = NormalisedImages(splits.train, preprocessing)
    return Loaded(source, model, preprocessing, train, normalised(splits.validation), normalised(splits.test))
