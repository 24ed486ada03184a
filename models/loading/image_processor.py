"""A Hugging Face image processor's settings as a `Preprocessing`, which a run can store and an ONNX file can state."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from models.data.preprocessing import Preprocessing

# The mean error, as a share of the values' range, up to which two ways of resizing a smooth image count as the same.
TOLERANCE = 0.01


def preprocessing_of(processor: Any) -> Preprocessing | None:
    """None if the processor does something else too, such as padding, tiling or swapping the colour channels."""
    mean, std = np.zeros(1), np.ones(1)
    if getattr(processor, "do_normalize", False):
        mean, std = np.atleast_1d(processor.image_mean), np.atleast_1d(processor.image_std)
    scale = 255 * (processor.rescale_factor if getattr(processor, "do_rescale", False) else 1)
    normalisation = tuple((mean / scale).round(8).tolist()), tuple((std / scale).round(8).tolist())
    interpolation = "bicubic" if getattr(processor, "resample", None) == Image.Resampling.BICUBIC else "bilinear"
    channels = 1 if len(mean) == 1 and getattr(processor, "do_normalize", False) else 3
    square, wide = _gradient(channels, 301, 301), _gradient(channels, 301, 451)
    outputs = [processor(images=image, return_tensors="pt")["pixel_values"][0] for image in (square, wide)]
    # Some processors keep the aspect ratio, where a search takes one size. Those can only be matched on a square.
    image, expected = (wide, outputs[1]) if outputs[0].shape == outputs[1].shape else (square, outputs[0])
    size = expected.shape[-2], expected.shape[-1]
    crops = 1.0, getattr(processor, "crop_pct", None) or 1.0, size[0] / (_resized_height(processor) or size[0])
    options = [
        Preprocessing(
            *normalisation,
            size,
            crop,
            interpolation,
            stretch=stretch,
            method="transformers",
        )
        for crop in crops
        for stretch in (False, True)
    ]
    errors = [float((option(image) - expected).abs().mean()) for option in options]
    matches = expected.ndim == 3 and min(errors) <= TOLERANCE * float(expected.max() - expected.min())
    return options[errors.index(min(errors))] if matches else None


def _resized_height(processor: Any) -> int | None:
    size = dict(getattr(processor, "size", None) or {})
    return size.get("height") or size.get("shortest_edge")


def _gradient(channels: int, height: int, width: int) -> torch.Tensor:
    """A uint8 image whose channels are ramps in different directions, so that any crop or swap shows."""
    down, across = torch.meshgrid(torch.linspace(0, 1, height), torch.linspace(0, 1, width), indexing="ij")
    return (255 * torch.stack([across, down, 1 - across * down])[:channels]).byte()
