"""Loading and validating the training, validation and test splits of `.npz` files."""

import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from models.data.image_files import as_uint8
from models.data.npz import array_names, as_class_indices, find_keys, read_arrays
from models.data.preprocessing import Preprocessing
from models.data.split_names import SPLIT_NAMES, find_splits
from models.errors import LoadError

CHANNEL_COUNTS = (1, 3)
# Float images within [0, 255] whose maximum exceeds this are refused: they were probably never divided by 255.
UNSCALED_THRESHOLD = 100


# "images" get their channel axis first. For a network without a Conv2d, samples keep their layout: uint8 with three or
# more axes is pixels, and other integers are "tokens" or "numbers".
ArrayKind = Literal["images", "tokens", "numbers"]


@dataclass(frozen=True)
class Reading:
    """With `as_first`, arrays are read as the first release read them, so that its runs go on with the same samples."""

    kind: ArrayKind = "images"
    bit_depth: int | None = None
    as_first: bool = False


AS_IMAGES = Reading()


@dataclass(frozen=True)
class Images:
    """`x` is N x C x H x W, uint8 or float32; `y` holds N class indices, or None if the file has none.

    Samples that are not images keep the shape that they were saved in, and may be int64.
    """

    x: Tensor
    y: Tensor | None
    path: Path


@dataclass(frozen=True)
class Splits:
    train: Images
    validation: Images | None = None
    test: Images | None = None

    def with_floats(self) -> "Splits":
        """With int64 samples as float32."""
        parts = (self.train, self.validation, self.test)
        train, *others = (replace(p, x=p.x.float()) if p and p.x.dtype == torch.int64 else p for p in parts)
        assert train is not None
        return Splits(train, *others)

    def present(self) -> list[Images]:
        return [part for part in (self.train, self.validation, self.test) if part is not None]


class NormalisedImages(Dataset[Any]):
    """Preprocesses each image on access, so that uint8 data is never converted to float all at once."""

    is_checked = True

    def __init__(self, images: Images, preprocessing: Preprocessing) -> None:
        self.images = images.x
        self.targets = images.y
        self.preprocessing = preprocessing

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int | Tensor) -> Any:
        x = self.preprocessing(self.images[index])
        return x if self.targets is None else (x, self.targets[index])


def load_splits(
    path: Path, reading: Reading = AS_IMAGES, max_samples: int | None = None, seed: int = 0, balanced: bool = True
) -> Splits:
    """Read one `.npz` file, or a folder with `train.npz` and optionally `val.npz` and `test.npz`.

    One file may hold several splits under Keras-style names, such as `x_train` and `x_test`.
    `max_samples` is the number of samples that the caller will draw. If it is given, a large training or validation
    array is subsampled: evenly by class if `balanced`, and otherwise uniformly.
    """
    if not path.exists():
        raise LoadError(f"{path} does not exist: give --data an .npz file or a folder with train.npz")
    files: list[Path | None] = [path, None, None]
    if path.is_dir() and reading.as_first:
        files = [file if (file := path / f"{split}.npz").exists() else None for split in SPLIT_NAMES]
    elif path.is_dir():
        files = find_splits(path.iterdir(), ".npz")
    if files[0] is None:
        raise LoadError(f"{path} has no train.npz: add one with arrays x and y, or give --data an .npz file")
    train, *others = (
        _read_split(file or files[0], split, file is not None, reading, limit, seed, balanced)
        for file, split, limit in zip(files, SPLIT_NAMES, (max_samples, max_samples, None), strict=True)
    )
    assert train is not None
    splits = Splits(train, *others)
    for part in splits.present():
        if part.x.shape[1:] != splits.train.x.shape[1:]:
            raise LoadError(
                f"{part.path} has images of shape {tuple(part.x.shape[1:])} but the training split has "
                f"{tuple(splits.train.x.shape[1:])}: save every split at one size"
            )
    return splits


def _read_split(
    path: Path, split: str, required: bool, reading: Reading, max_samples: int | None, seed: int, balanced: bool
) -> Images | None:
    """Read one split from `path`.

    A `required` split must be there, and may use the plain names `x` and `y`. Any other is looked for only under
    Keras-style names such as `x_test`, and is None if the file lacks it.
    """
    remedy = "write it with numpy.savez(path, x=images, y=labels), from arrays of numbers"
    try:
        names = array_names(path)
        keys = find_keys(names, split, required, reading.as_first)
        if keys is None and required:
            raise LoadError(f"{path} holds {', '.join(names) or 'nothing'}, not x and y: {remedy}")
        arrays = keys and read_arrays(path, keys, max_samples, seed, balanced)
    except LoadError:
        raise
    except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise LoadError(f"{path} is not a readable .npz file: {remedy}") from error
    return as_images(*arrays, path, reading) if arrays else None


def as_images(x: np.ndarray, y: np.ndarray | None, path: Path, reading: Reading = AS_IMAGES) -> Images:
    has_numbers = x.ndim > 1 and x.size > 0 and x.dtype.kind in "uif"
    if reading.bit_depth and has_numbers and x.dtype.kind != "f" and x.dtype != np.uint8:
        x = as_uint8(x, reading.bit_depth, f"x in {path}")
    keeps_layout = reading.kind != "images" and has_numbers and not (reading.as_first and x.ndim == 4)
    images = _as_non_images(x, path, reading) if keeps_layout else _as_images(x, path)
    if y is not None and y.shape[:1] != (len(images),):
        raise LoadError(f"{path} has {len(images)} images and {len(np.atleast_1d(y))} labels: give one label per image")
    return Images(images, None if y is None else _as_labels(y, path), path)


def _as_non_images(x: np.ndarray, path: Path, reading: Reading) -> Tensor:
    if not np.isfinite([x.min(), x.max()]).all():
        raise LoadError(f"x in {path} holds NaN or infinite values: remove those samples")
    is_pixels = x.dtype == np.uint8 and (x.ndim > 2 or reading.as_first)
    is_tokens = x.dtype.kind != "f" and (reading.kind == "tokens" or reading.as_first)
    return torch.from_numpy(np.ascontiguousarray(x, np.uint8 if is_pixels else np.int64 if is_tokens else np.float32))


def _as_images(x: np.ndarray, path: Path) -> Tensor:
    if x.ndim not in (3, 4) or x.size == 0 or x.dtype.kind not in "uif":
        raise LoadError(
            f"x in {path} is {x.dtype} of shape {x.shape}: save images as numbers, "
            "N x H x W x C, N x C x H x W or N x H x W"
        )
    if x.ndim == 3:
        x = x[:, None]
    elif x.shape[1] not in CHANNEL_COUNTS and (x.shape[3] in CHANNEL_COUNTS or x.shape[3] < x.shape[1]):
        x = x.transpose(0, 3, 1, 2)
    low, high = x.min(), x.max()
    if not np.isfinite([low, high]).all():
        raise LoadError(f"x in {path} holds NaN or infinite values: remove those images")
    is_float = x.dtype.kind == "f"
    if (low >= 0 and UNSCALED_THRESHOLD < high <= 255) if is_float else (low < 0 or high > 255):
        raise LoadError(
            f"x in {path} ranges from {low:g} to {high:g}: save uint8 or floats in [0, 1], or give --bit-depth"
        )
    return torch.from_numpy(np.ascontiguousarray(x, dtype=np.float32 if is_float else np.uint8))


def _as_labels(y: np.ndarray, path: Path) -> Tensor | None:
    """Class indices, or None for segmentation masks and real-valued targets, which only a user's metric can score."""
    y = as_class_indices(y)
    if y.ndim > 1 or (y.dtype.kind == "f" and np.isfinite(y).all() and (y % 1).any()):
        return None
    if y.dtype.kind not in "uifb" or not (np.isfinite(y) & (y >= 0)).all():
        raise LoadError(f"y in {path} is not a list of class indices: save one non-negative integer per image")
    return torch.from_numpy(y.astype(np.int64))
