"""`Loaded`: a network and its data, as the flags name them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from amc_env.data.reading import Data
from experiments.cli.flags import Pixels, Source, Text
from models.data.datasets import ArrayKind, NormalisedImages
from models.data.preprocessing import Preprocessing
from models.loading.hugging_face import PREFIX
from models.names import PUBLIC_DATA


@dataclass(frozen=True)
class Loaded:
    """A network and its data. `label_ranges` holds every label in use, to check against the network's classes.

    Text has no `preprocessing`. `notices` are a label and a line each, for a command's header.
    """

    source: Source
    model: nn.Module
    preprocessing: Preprocessing | None
    train: Data
    validation: Data | None
    test: Data | None
    label_ranges: list[Tensor]
    notices: Sequence[tuple[str, str]] = ()
    arrays: ArrayKind | None = None

    @property
    def noun(self) -> str:
        return "Images" if self.preprocessing and self.preprocessing.axes == 2 else "Samples"

    @property
    def normalisation(self) -> str:
        """What is done to the stored values, for a command's header. Image files are always decoded to uint8."""
        if self.preprocessing is None:
            return "token ids"
        dtype = self.train.images.dtype if isinstance(self.train, NormalisedImages) else torch.uint8
        return self.preprocessing.describe(dtype)

    def describe(self) -> dict[str, Any]:
        """The entries for `config.json`: the flags that reload this source, with absolute paths, and the resizing."""
        source, preprocessing = self.source, self.preprocessing
        public, folder = split_public(source.data or "")
        files = {
            "model": absolute_reference(source.model),
            "weights": source.weights and str(source.weights.resolve()),
            "data": source.data and f"{public}{':' * bool(public)}{folder.resolve()}",
        }
        if preprocessing is None:
            return files | {field.name: getattr(source, field.name) for field in fields(Text)}
        return files | {
            "mean": list(preprocessing.mean),
            "std": list(preprocessing.std),
            "input_size": source.input_size,
            "num_classes": source.num_classes,
            "resize": preprocessing.stored_resize(),
            **{field.name: getattr(source, field.name) for field in fields(Pixels)},
            "arrays": self.arrays,
        }


def absolute_reference(reference: str) -> str:
    """Make the path in `FILE.py:FUNCTION` or `hf:FOLDER` absolute. Any other reference is returned unchanged."""
    if reference.startswith(PREFIX):
        folder = Path(reference.removeprefix(PREFIX)).expanduser()
        return f"{PREFIX}{folder.resolve()}" if folder.is_dir() else reference
    file, _, function = reference.rpartition(":")
    return f"{Path(file).resolve()}:{function}" if file.endswith(".py") else reference


def split_public(data: str) -> tuple[str, Path]:
    """Split a `--data` such as `cifar10:DIR` into the data set's name and folder. A plain path has an empty name."""
    name, _, folder = data.partition(":")
    return (name, Path(folder).expanduser()) if name in PUBLIC_DATA and folder else ("", Path(data))
