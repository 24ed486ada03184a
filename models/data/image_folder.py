"""Image folders: one subfolder per class, or no subfolders if the images have no labels."""

import hashlib
import heapq
import math
import os
import unicodedata
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from models.data.preprocessing import Preprocessing
from models.errors import LoadError, SkippedImageWarning

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
SPLIT_NAMES = (("train",), ("val", "valid", "validation"), ("test",))
SIZE_SAMPLES = 32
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


@dataclass(frozen=True)
class Folder:
    """One split's folder.

    `classes` are always the training split's sorted class names, so labels agree even if this split lacks a class.
    `labels` has their labels, if those are not their positions.
    """

    path: Path
    classes: tuple[str, ...]
    labels: tuple[int, ...] = ()

    def labelled_as(self, names: Mapping[int, str]) -> "Folder":
        """With the labels that a model gives to these `names`, if it has one for each of the classes."""
        by_name = {_nfc(name).casefold(): label for label, name in names.items()}
        labels = tuple(by_name.get(_nfc(name).casefold(), -1) for name in self.classes)
        return self if -1 in labels or len(set(labels)) < len(labels) else replace(self, labels=labels)

    def by_class(self) -> Iterator[tuple[int, Path]]:
        """Each class's label and subfolder. A folder without labels counts as class 0."""
        if not self.classes:
            yield 0, self.path
        labels = dict(zip(map(_nfc, self.classes), self.labels or range(len(self.classes)), strict=True))
        yield from ((labels[_nfc(name)], self.path / name) for name in _subfolders(self.path) if labels)

    def sample(self, max_samples: int, seed: int, balanced: bool = True) -> list[tuple[str, int]]:
        """Random (file, label) pairs, enough for the caller to draw `max_samples` from.

        Each class keeps the files with the smallest seeded hash of their relative path. So the result does not depend
        on the order of the directory listing, and the memory does not grow with the folder.
        """

        def sort_key(file: str) -> bytes:
            name = os.fsencode(_nfc(os.sep + os.path.relpath(file, self.path)))
            return hashlib.blake2b(f"{seed}/".encode() + name, digest_size=8).digest()

        def draw_readable(folder: Path, quota: int) -> list[str]:
            """Redraw until every file decodes. The result is the same as if the damaged files did not exist."""
            known: dict[str, bool] = {}
            while True:
                files = (file for file in _image_files(folder) if known.get(file, True))
                drawn = heapq.nsmallest(quota, files, sort_key)
                known |= {file: _is_readable(file) for file in drawn if file not in known}
                if all(known[file] for file in drawn):
                    return drawn

        folders = dict(self.by_class())
        if balanced:  # twice an equal share, so that large classes can make up for small ones
            quotas = dict.fromkeys(folders, min(2 * max_samples // max(len(self.classes), 1) + 1, max_samples))
        else:
            sizes = {label: sum(1 for _ in _image_files(folder)) for label, folder in folders.items()}
            total = max(sum(sizes.values()), 1)
            quotas = {label: math.ceil(max_samples * size / total) for label, size in sizes.items()}
        files = [(file, label) for label, folder in folders.items() for file in draw_readable(folder, quotas[label])]
        if not files:
            raise LoadError(f"{self.path} has no train.npz and no images: give --data a folder with one or the other")
        return files


class SampledImages(Dataset[Any]):
    """The files from `Folder.sample`, decoded on access."""

    def __init__(
        self, folder: Folder, files: list[tuple[str, int]], preprocessing: Preprocessing, channels: int
    ) -> None:
        self._files, self._preprocessing, self._channels = files, preprocessing, channels
        self.targets = [label for _, label in files] if folder.classes else None

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> Any:
        file, label = self._files[index]
        image = self._preprocessing(read_image(file, self._channels))
        return image if self.targets is None else (image, label)


class AllImages(IterableDataset[tuple[Tensor, int]]):
    """Streams every readable image of a folder."""

    def __init__(self, folder: Folder, preprocessing: Preprocessing, channels: int) -> None:
        self._folder, self._preprocessing, self._channels = folder, preprocessing, channels

    def __iter__(self) -> Iterator[tuple[Tensor, int]]:
        for label, folder in self._folder.by_class():
            files = filter(_is_readable, _image_files(folder))
            yield from ((self._preprocessing(read_image(file, self._channels)), label) for file in files)


def find_folders(path: Path) -> tuple[Folder, Folder | None, Folder | None]:
    """The training, validation and test splits. A test folder without classes is ignored: it gives no accuracy."""
    train, validation, test = (next((path / n for n in names if (path / n).is_dir()), None) for names in SPLIT_NAMES)
    if train is None and (split := validation or test) and _subfolders(split):
        raise LoadError(f"{path} has {split.name}/ but no train/: add train/, or give --data {split}")
    if train is None:
        return Folder(path, _subfolders(path)), None, None
    classes = _subfolders(train)
    for split in filter(None, (validation, test)):
        if unknown := [name for name in _subfolders(split) if _nfc(name) not in map(_nfc, classes)]:
            raise LoadError(
                f"{split} has the class {unknown[0]!r} but {train} does not: give both the same class folders"
            )
    return (
        Folder(train, classes),
        Folder(validation, classes if _subfolders(validation) else ()) if validation else None,
        Folder(test, classes) if test and _subfolders(test) else None,
    )


def read_image(file: str, channels: int) -> Tensor:
    """The image as uint8 of shape `channels` x H x W, with its EXIF orientation applied."""
    try:
        with _open(file) as stored:
            image = _upright(stored)
            if image.mode.startswith("I") or image.mode == "F":
                image = _to_uint8(image)
            pixels = np.array(image.convert({1: "L", 4: "RGBA"}.get(channels, "RGB")))
    except LoadError:
        raise
    except DECODE_ERRORS as error:
        raise LoadError(f"{file} is a damaged image: remove or replace it") from error
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)


def common_size(files: list[tuple[str, int]]) -> tuple[int, int] | None:
    """The (height, width) shared by about `SIZE_SAMPLES` evenly spaced files, or None if their sizes differ."""
    sizes = set()
    for file, _ in files[:: max(len(files) // SIZE_SAMPLES, 1)]:
        with _open(file) as image:
            sizes.add(_upright(image).size[::-1])
    return sizes.pop() if len(sizes) == 1 else None


def _upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation. `ImageOps.exif_transpose` also rewrites the other tags, and fails on bad ones."""
    image.load()  # Pillow applies a TIFF's orientation while loading it
    try:
        with warnings.catch_warnings(action="ignore"):
            transpose = EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged tags can raise nearly anything, and the pixels are still good
        return image
    return image if transpose is None else image.transpose(transpose)


def _to_uint8(image: Image.Image) -> Image.Image:
    """Rescale a 16-bit, 32-bit or float image to 8 bits. Pillow's `convert` would clip the values instead."""
    values = np.asarray(image)
    if image.mode == "F":
        values = np.nan_to_num(values * (255 if values.max() <= 1 else 1)).round()
    elif image.mode != "I" or values.max() > 255:
        values = values >> 8
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def _is_readable(file: str) -> bool:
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


def _nfc(name: str) -> str:
    """Normalise a name's Unicode, because macOS stores an accent as a separate combining character."""
    return unicodedata.normalize("NFC", name)


def _subfolders(path: Path) -> tuple[str, ...]:
    with os.scandir(path) as entries:
        return tuple(sorted(entry.name for entry in entries if entry.is_dir() and not _is_hidden(entry.name)))


def _image_files(path: Path | str) -> Iterator[str]:
    with os.scandir(path) as entries:
        for entry in entries:
            if _is_hidden(entry.name):
                continue
            if entry.is_dir():
                yield from _image_files(entry.path)
            elif entry.name.lower().endswith(SUFFIXES):
                yield entry.path


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
