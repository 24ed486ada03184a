"""Reading samples and labels from an `.npz` file, without holding more of a large one than is needed."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from models.errors import LoadError

# Of an `x` beyond this size, a random part is kept: this much, or the samples wanted if they are more.
KEPT_BYTES = 2**27
READ_BYTES = 2**24
# The most that an array may unpack to, and the most of one that is ever held.
MAX_UNPACKED_BYTES = 2**35
MAX_HELD_BYTES = 2**33
# Names of samples and labels, in lower case. Keras's add the split: `x_train`.
PAIRS = (("x", "y"), ("images", "labels"), ("data", "labels"), ("data", "target"), ("arr_0", "arr_1"))
SPLIT_NAMES = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}


@dataclass(frozen=True)
class Keys:
    x: str
    y: str | None


def array_names(path: Path) -> list[str]:
    with np.load(path, allow_pickle=False) as arrays:
        return list(arrays)


def find_keys(names: list[str], split: str, plain: bool = True) -> Keys | None:
    """The arrays that are named for this split or, if `plain`, for none."""
    known = {name.lower(): name for name in reversed(names)} | {name: name for name in names}
    forms = ["{}"] * plain + [form for word in SPLIT_NAMES[split] for form in (f"{{}}_{word}", f"{word}_{{}}")]
    found = [Keys(known[f.format(x)], known.get(f.format(y))) for f in forms for x, y in PAIRS if f.format(x) in known]
    return next((keys for keys in found if keys.y and keys.x == found[0].x), found[0] if found else None)


def read_arrays(
    path: Path, keys: Keys, most: int | None, seed: int, balanced: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Given the `most` samples that will be drawn, the others may be left out."""
    with np.load(path, allow_pickle=False) as arrays:
        _check_size(arrays, path, keys.x, MAX_UNPACKED_BYTES if most else MAX_HELD_BYTES)
        y = None if keys.y is None else _read_whole(arrays, path, keys.y)
        if most is not None:
            with arrays.zip.open(f"{keys.x}.npy") as stream:
                if part := _read_part(stream, y, most, seed, balanced):
                    return part
        return _read_whole(arrays, path, keys.x), y


def class_column(y: np.ndarray) -> np.ndarray:
    """Labels that were saved as a column, or one-hot, as one index a sample. Others stay as they are."""
    if y.ndim == 2 and y.shape[1] == 1:
        return y[:, 0]
    is_one_hot = y.ndim == 2 and y.dtype.kind in "uifb" and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all()
    return np.asarray(y.argmax(1)) if is_one_hot else y


def _read_whole(arrays: Any, path: Path, name: str) -> np.ndarray:
    _check_size(arrays, path, name, MAX_HELD_BYTES)
    return np.asarray(arrays[name])


def _check_size(arrays: Any, path: Path, name: str, most: int) -> None:
    """From the header alone."""
    with arrays.zip.open(f"{name}.npy") as stream:
        shape, _, dtype = _read_header(stream)
    if (size := math.prod(shape) * dtype.itemsize) > most:
        raise LoadError(
            f"{name} in {path} unpacks to {size / 2**30:,.1f} GiB, over the limit of {most >> 30}: save a sample"
        )


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    return (npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0)(stream)


def _read_part(
    stream: IO[bytes], y: np.ndarray | None, most: int, seed: int, balanced: bool
) -> tuple[np.ndarray, np.ndarray | None] | None:
    shape, is_fortran, dtype = _read_header(stream)
    row_bytes = max(math.prod(shape[1:]) * dtype.itemsize, 1)
    kept = max(KEPT_BYTES // row_bytes, min(most, MAX_HELD_BYTES // row_bytes), 1)
    if not shape or shape[0] <= kept or is_fortran or dtype.kind not in "uif":
        return None
    if y is not None and y.shape[:1] != shape[:1]:
        return None
    rows = np.sort(_balanced_shuffle(shape[0], class_column(y) if balanced and y is not None else None, seed)[:kept])
    x, step = np.empty((kept, *shape[1:]), dtype), max(READ_BYTES // row_bytes, 1)
    for start in range(0, shape[0], step):
        block = np.frombuffer(stream.read(step * row_bytes), dtype).reshape(min(step, shape[0] - start), *shape[1:])
        first, last = rows.searchsorted([start, start + step])
        x[first:last] = block[rows[first:last] - start]
    return x, None if y is None else y[rows]


def _balanced_shuffle(count: int, y: np.ndarray | None, seed: int) -> np.ndarray:
    """The classes take turns, so that a rare one is kept whole."""
    shuffled = np.random.default_rng(seed).permutation(count)
    if y is None or y.size != count:
        return shuffled
    by_class = shuffled[y.ravel()[shuffled].argsort(kind="stable")]
    labels = y.ravel()[by_class]
    turns = np.empty(count, np.int64)
    turns[by_class] = np.arange(count) - labels.searchsorted(labels)
    return shuffled[turns[shuffled].argsort(kind="stable")]
