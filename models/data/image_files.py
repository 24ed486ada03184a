"""Decoding one image file."""

import warnings

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from models.errors import BitDepthWarning, LoadError, SkippedImageWarning

MAX_PIXELS = 2**27
# For each EXIF orientation, the operation that makes the image upright.
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# What Pillow raises for a file that it cannot decode.
DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError)


def read_image(file: str, channels: int, bit_depth: int | None = None) -> Tensor:
    """The image as uint8 of shape `channels` x H x W, with its EXIF orientation applied.

    A file with more than 8 bits a value holds `bit_depth` of them. Without it, each file is judged by itself, as the
    first release did.
    """
    try:
        with _open(file) as stored:
            is_colour_tiff = stored.format == "TIFF" and not _is_deep_grey(stored)
            values = _deep_values(stored, file) if bit_depth or _is_deep_grey(stored) else None
            if values is not None and is_colour_tiff and bit_depth != 16:
                raise LoadError(f"only the top 8 bits of {file}, a 16-bit colour TIFF, can be read: save it as PNG")
            if values is None:
                image = _upright(stored, stored)
            else:
                pixels = as_uint8(values, bit_depth, file) if bit_depth else _guessed_pixels(stored, values, file)
                image = _upright(Image.fromarray(pixels), stored)
            pixels = np.array(image.convert({1: "L", 4: "RGBA"}.get(channels, "RGB")))
    except LoadError:
        raise
    except DECODE_ERRORS as error:
        raise LoadError(f"{file} is a damaged image: remove or replace it") from error
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)


def as_uint8(values: np.ndarray, bit_depth: int, source: object) -> np.ndarray:
    """The top 8 of `bit_depth` bits. Floats of at most 1 are shares of the full range."""
    if not np.isfinite(values).all():
        raise LoadError(f"{source} holds NaN or infinite values: remove or repair it")
    if values.dtype.kind == "f":
        values = (values * (2**bit_depth - 1 if values.max() <= 1 else 1)).round().astype(np.int64)
    if values.max() >> bit_depth:
        raise LoadError(
            f"{source} holds the value {values.max():,}, which has over {bit_depth} bits: raise --bit-depth"
        )
    return np.asarray(values.clip(0) >> (bit_depth - 8), np.uint8)


def deep_range(file: str) -> tuple[float, bool] | None:
    """For a file with more than 8 bits a value: its largest value, and whether its format says 16 bits."""
    with _open(file) as image:
        is_16_bit = image.mode not in ("I", "F") or image.format == "PPM"
        values = _deep_values(image, file)
        return None if values is None else (float(np.nan_to_num(values).max()), is_16_bit)


def image_size(file: str) -> tuple[int, int]:
    with _open(file) as image:
        return _upright(image, image).size[::-1]


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _deep_values(image: Image.Image, file: str) -> np.ndarray | None:
    """The values as they are stored, if they have more than 8 bits. Pillow keeps only the top 8 of a colour image."""
    if _is_deep_grey(image):
        return np.asarray(image)
    if not any(";16" in str(tile.args) for tile in getattr(image, "tile", ())) or image.format not in ("PNG", "TIFF"):
        return None
    if image.format == "TIFF":
        return np.asarray(image).astype(np.uint16) << 8
    from torchvision.io import decode_image

    return decode_image(file).permute(1, 2, 0).numpy()


def _guessed_pixels(image: Image.Image, values: np.ndarray, file: str) -> np.ndarray:
    if image.mode == "F":
        if np.isnan(values).any():
            warnings.warn(f"{file} holds NaN, which is read as black: repair it", BitDepthWarning, stacklevel=1)
        values = np.nan_to_num(values * (255 if values.max() <= 1 else 1)).round()
    elif image.mode != "I" or values.max() > 255:
        values = values >> 8
    return values.clip(0, 255).astype(np.uint8)


def _upright(image: Image.Image, stored: Image.Image) -> Image.Image:
    """Apply the orientation of `stored`. `ImageOps.exif_transpose` also rewrites the tags, and fails on bad ones."""
    stored.load()  # Pillow applies a TIFF's orientation while loading it
    try:
        with warnings.catch_warnings(action="ignore"):
            transpose = EXIF_TRANSPOSES.get(stored.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged tags can raise nearly anything, and the pixels are still good
        return image
    return image if transpose is None else image.transpose(transpose)


def is_readable(file: str) -> bool:
    try:
        with _open(file) as image:
            image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
            image.load()
    except LoadError:
        raise
    except DECODE_ERRORS:
        warnings.warn(f"{file} cannot be decoded as an image, and is skipped", SkippedImageWarning, stacklevel=1)
        return False
    return True


def _open(file: str) -> Image.Image:
    too_large = LoadError(f"{file} has over {MAX_PIXELS:,} pixels: scale it down, or remove it")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file)
    except Image.DecompressionBombError as error:
        raise too_large from error
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise too_large
    return image
