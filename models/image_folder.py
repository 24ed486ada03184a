"""Folders of images: one subfolder a class, or none for images without labels."""

import hashlib
import heapq
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from models.errors import LoadError
from models.preprocessing import Preprocessing

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
SPLIT_NAMES = (("train",), ("val", "valid", "validation"), ("test",))
SIZES_LOOKED_AT = 32


@dataclass(frozen=True)
class Folder:
    """`classes` are the training split's, in sorted order, so that a class missing here shifts no label."""

    path: Path
    classes: tuple[str, ...]

    def by_class(self) -> Iterator[tuple[int, Iterator[str]]]:
        if not self.classes:
            yield 0, _image_files(self.path)
        for label, name in enumerate(self.classes):
            if (self.path / name).is_dir():
                yield label, _image_files(self.path / name)

    def sample(self, most: int, seed: int) -> list[tuple[str, int]]:
        """Enough files for a balanced draw of `most`. Only those are held, whatever the order of the listing."""

        def lot(file: str) -> bytes:
            return hashlib.blake2b(
                f"{seed}/".encode() + os.fsencode(file[len(str(self.path)) :]), digest_size=8
            ).digest()

        # Twice the even share, so that large classes can make up for small ones.
        share = min(2 * most // max(len(self.classes), 1) + 1, most)
        files = [(file, label) for label, files in self.by_class() for file in heapq.nsmallest(share, files, lot)]
        if not files:
            raise LoadError(f"{self.path} has no train.npz and no images: give --data a folder with one or the other")
        return files


class SampledImages(Dataset[Any]):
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
    def __init__(self, folder: Folder, preprocessing: Preprocessing, channels: int) -> None:
        self._folder, self._preprocessing, self._channels = folder, preprocessing, channels

    def __iter__(self) -> Iterator[tuple[Tensor, int]]:
        for label, files in self._folder.by_class():
            yield from ((self._preprocessing(read_image(file, self._channels)), label) for file in files)


def find_folders(path: Path) -> tuple[Folder, Folder | None, Folder | None]:
    """The training, validation and test splits. A test folder without classes has nothing to report on."""
    train, validation, test = (next((path / n for n in names if (path / n).is_dir()), None) for names in SPLIT_NAMES)
    if train is None and (split := validation or test) and _subfolders(split):
        raise LoadError(f"{path} has {split.name}/ but no train/: add that, or give --data {split}")
    if train is None:
        return Folder(path, _subfolders(path)), None, None
    classes = _subfolders(train)
    for split in filter(None, (validation, test)):
        if unknown := sorted(set(_subfolders(split)) - set(classes)):
            raise LoadError(
                f"{split} has the class {unknown[0]!r} and {train} has not: give both the same class folders"
            )
    return (
        Folder(train, classes),
        Folder(validation, classes if _subfolders(validation) else ()) if validation else None,
        Folder(test, classes) if test and _subfolders(test) else None,
    )


def read_image(file: str, channels: int) -> Tensor:
    """Upright, as uint8 of shape `channels` x H x W."""
    with _open(file) as stored:
        try:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            pixels = np.array(image.convert({1: "L", 4: "RGBA"}.get(channels, "RGB")))
        except (OSError, ValueError) as error:
            raise LoadError(f"{file} is a damaged image: remove or replace it") from error
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)


def common_size(files: list[tuple[str, int]]) -> tuple[int, int] | None:
    """The height and width of the images, if a spread of them agree on one."""
    sizes = set()
    for file, _ in files[:: max(len(files) // SIZES_LOOKED_AT, 1)]:
        with _open(file) as image:
            sizes.add((image.height, image.width))
    return sizes.pop() if len(sizes) == 1 else None


def _open(file: str) -> Image.Image:
    try:
        return Image.open(file)
    except (OSError, Image.DecompressionBombError) as error:
        raise LoadError(f"{file} cannot be opened as an image: remove or replace it") from error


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
