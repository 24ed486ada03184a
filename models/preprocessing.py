"""How stored images become a network's input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from models.errors import LoadError


@dataclass(frozen=True)
class Preprocessing:
    """Scale to [0, 1], subtract `mean`, divide by `std`. One value serves every channel."""

    mean: Sequence[float]
    std: Sequence[float]

    def __post_init__(self) -> None:
        if not all(math.isfinite(value) for value in (*self.mean, *self.std)) or min(self.std) <= 0:
            raise LoadError(f"cannot normalise with {self}: give finite numbers, and a --std above 0")

    def __call__(self, images: Tensor) -> Tensor:
        scaled = images / 255 if images.dtype == torch.uint8 else images
        return (scaled - torch.tensor(self.mean).view(-1, 1, 1)) / torch.tensor(self.std).view(-1, 1, 1)

    def __str__(self) -> str:
        mean, std = (" ".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        return f"mean {mean}, std {std}"

    def check_channels(self, channels: int) -> None:
        if {len(self.mean), len(self.std)} - {1, channels}:
            raise LoadError(
                f"{self} does not fit images with {channels} channel(s): "
                "give --mean and --std one value, or one for each channel"
            )
