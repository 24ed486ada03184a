"""How stored images become a network's input."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from models.errors import LoadError


@dataclass(frozen=True)
class Preprocessing:
    """(x - `mean`) / `std`, where uint8 input is first divided by 255. int64 input (token ids) is left unchanged.

    A single mean or std applies to every channel.

    If `size` is set, an image of another size is first resized to cover `size / crop`, then centre-cropped to `size`.
    With `stretch`, the resizing does not keep the aspect ratio. With `pad`, the image is resized to fit inside
    `size / crop`, and the border gets the mean colour.
    `method` says how sizes are rounded: as in "torchvision" and timm, as in "transformers", or as the "first" release
    of this package did, whose runs must go on with the same samples.
    `axes` is the number of axes after the channel axis: 2 for images, 1 for signals, 3 for volumes, 0 for table rows.
    """

    mean: Sequence[float]
    std: Sequence[float]
    size: tuple[int, int] | None = None
    crop: float = 1.0
    interpolation: str = "bilinear"
    axes: int = 2
    stretch: bool = False
    pad: bool = False
    method: str = "torchvision"

    def __post_init__(self) -> None:
        if not all(math.isfinite(value) for value in (*self.mean, *self.std)) or min(self.std) <= 0:
            raise LoadError(f"cannot normalise with {self}: give finite numbers, and a --std above 0")

    def __call__(self, images: Tensor) -> Tensor:
        if images.dtype == torch.int64:  # token ids are not normalised
            return images
        if not self.size or images.shape[-2:] == self.size:
            return self._normalise(images)
        if self.method == "first":
            return self._normalise(self._resize_as_first(images, *self.size))
        # torchvision is imported lazily, because it takes a second.
        from torchvision.transforms.v2 import InterpolationMode, functional

        names = {"nearest": "nearest-exact", "bicubic": "bicubic", "lanczos": "bicubic"}
        mode = InterpolationMode(names.get(self.interpolation, "bilinear"))
        resized = functional.resize(images, self._resized_sides(self.size, *images.shape[-2:]), mode, antialias=True)
        if self.method == "transformers":
            top, left = ((side - wanted) // 2 for side, wanted in zip(resized.shape[-2:], self.size, strict=True))
            return self._normalise(functional.crop(resized, top, left, *self.size))
        return functional.center_crop(self._normalise(resized), list(self.size)).contiguous()

    def _resized_sides(self, size: tuple[int, int], height: int, width: int) -> list[int]:
        """The argument of torchvision's `resize`. One number is the length of the shorter side."""
        target = [math.floor(side / min(self.crop, 1) + 1e-9) for side in size]  # 232 must not come out as 231.999
        if self.stretch:
            return target
        if target[0] == target[1] and not self.pad:
            return target[:1]
        ratio = (max if self.pad else min)(height / target[0], width / target[1])
        return [max(round(side / ratio), 1) for side in (height, width)]

    def _normalise(self, images: Tensor) -> Tensor:
        scaled = images / 255 if images.dtype == torch.uint8 else images
        mean, std = (torch.tensor(values).view(-1, *[1] * self.axes) for values in (self.mean, self.std))
        return (scaled - mean) / std

    def _resize_as_first(self, images: Tensor, height: int, width: int) -> Tensor:
        scale = max(height / images.shape[-2], width / images.shape[-1]) / min(self.crop, 1)
        sides = [
            max(int(side * scale), minimum) for side, minimum in zip(images.shape[-2:], (height, width), strict=True)
        ]
        if self.stretch:
            sides = [round(side / min(self.crop, 1)) for side in (height, width)]
        mode = "bicubic" if self.interpolation == "bicubic" else "bilinear"
        resized = F.interpolate(images.reshape(-1, *images.shape[-3:]), sides, mode=mode, antialias=True)
        top, left = (sides[0] - height) // 2, (sides[1] - width) // 2
        return resized[..., top : top + height, left : left + width].reshape(*images.shape[:-2], height, width)

    def stored_resize(self) -> dict[str, Any] | None:
        """The entry "resize" of a run's files."""
        stored = {key: getattr(self, key) for key in ("size", "crop", "interpolation", "stretch", "pad", "method")}
        return {key: value for key, value in stored.items() if value not in (False, "first")} if self.size else None

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Preprocessing | None":
        if stored.get("mean") is None:
            return None
        resize = stored.get("resize") or {}
        resize = resize and {"method": "first"} | resize | {"size": tuple(resize["size"])}
        return cls(stored["mean"], stored["std"], **resize)

    def __str__(self) -> str:
        mean, std = (" ".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        return f"mean {mean}, std {std}"

    def describe(self, dtype: torch.dtype) -> str:
        """What is done to the values of samples that are stored as `dtype`."""
        if dtype == torch.int64:
            return "integers, not normalised"
        return f"scaled to [0, 1], {self}" if dtype == torch.uint8 else str(self)

    def check_channels(self, channels: int) -> None:
        if {len(self.mean), len(self.std)} - {1, channels}:
            raise LoadError(
                f"{self} does not fit images with {channels} channel(s): "
                "give --mean and --std one value, or one for each channel"
            )
