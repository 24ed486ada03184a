"""Image folders: one subfolder per class, or no subfolders if the images have no labels."""

import hashlib
import heapq
import math
import os
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from models.data.image_files import deep_range, image_size, is_readable
from models.data.split_names import FIRST_SPLIT_NAMES, find_splits
from models.errors import BitDepthWarning, LoadError

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
SIZE_SAMPLES = 32
# 16-bit files whose values all have at most this many bits are probably from a sensor with fewer.
SUSPECT_BITS = 14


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
                known |= {file: is_readable(file) for file in drawn if file not in known}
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

    def __init__(self, folder: Folder, files: list[tuple[str, int]], read: Callable[[str], Tensor]) -> None:
        self._files, self._read = files, read
        self.targets = [label for _, label in files] if folder.classes else None

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> Any:
        file, label = self._files[index]
        image = self._read(file)
        return image if self.targets is None else (image, label)


class AllImages(IterableDataset[tuple[Tensor, int]]):
    """Streams every readable image of a folder. If it `is_checked`, a search does not first read it all for faults."""

    def __init__(self, folder: Folder, read: Callable[[str], Tensor], is_checked: bool = True) -> None:
        self._folder, self._read, self.is_checked = folder, read, is_checked

    def __iter__(self) -> Iterator[tuple[Tensor, int]]:
        for label, folder in self._folder.by_class():
            files = filter(is_readable, _image_files(folder))
            yield from ((self._read(file), label) for file in files)


def find_folders(path: Path, as_first: bool = False) -> tuple[Folder, Folder | None, Folder | None]:
    """The training, validation and test splits. A test folder without classes is ignored: it gives no accuracy."""
    if as_first:
        found = [
            next((path / name for name in names if (path / name).is_dir()), None)
            for names in FIRST_SPLIT_NAMES.values()
        ]
    else:
        found = _split_folders(path)
    train, validation, test = found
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


def _split_folders(path: Path) -> list[Path | None]:
    """A folder named Train may be a class: it is one if it holds images, and a folder with another name does too."""
    folders = [path / name for name in _subfolders(path)]
    splits = find_splits(folders)
    others = [folder for folder in folders if folder not in splits and next(_image_files(folder), None)]
    if splits[0] is None or not others:
        return splits
    is_nested, is_usual = bool(_subfolders(splits[0])), splits[0].name == "train"
    if is_nested and (is_usual or any(splits[1:])):
        return splits
    if is_nested or is_usual:
        raise LoadError(
            f"{splits[0]} may be a class like {others[0].name}/, or the training split: move all class folders into a "
            f"new train/, or give --data {splits[0]}"
        )
    return [None] * 3


def common_size(files: list[tuple[str, int]]) -> tuple[int, int] | None:
    """The (height, width) shared by about `SIZE_SAMPLES` evenly spaced files, or None if their sizes differ."""
    sizes = set(map(image_size, _some(files)))
    return sizes.pop() if len(sizes) == 1 else None


def assume_bit_depth(files: list[tuple[str, int]]) -> int | None:
    """16, or 8 for 32-bit files that hold no more. None if no file has more than 8 bits a value."""
    ranges = [found for file in _some(files) if (found := deep_range(file))]
    if not ranges:
        return None
    largest = max(value for value, _ in ranges)
    if largest <= 255 and not any(is_16_bit for _, is_16_bit in ranges):
        return 8
    if largest < 2**SUSPECT_BITS:
        bits = max(2 * math.ceil(int(largest).bit_length() / 2), 8)
        warnings.warn(
            f"the images are read as 16-bit, but their values end at {largest:,.0f}, so they come out nearly black: "
            f"if they hold {bits} bits, give --bit-depth {bits}",
            BitDepthWarning,
            stacklevel=1,
        )
    return 16


def _some(files: list[tuple[str, int]]) -> list[str]:
    return [file for file, _ in files[:: max(len(files) // SIZE_SAMPLES, 1)]]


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
