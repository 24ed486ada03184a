"""Reading samples and labels from an `.npz` file. A large array is streamed and subsampled, to bound the memory."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from models.data.split_names import FIRST_SPLIT_NAMES, SPLIT_NAMES
from models.errors import LoadError

# A larger `x` is randomly subsampled to this size, or to `max_samples` rows if that is more.
SUBSAMPLE_BYTES = 2**27
CHUNK_BYTES = 2**24
# Limits on an array's uncompressed size, and on the part of it that is loaded into memory.
MAX_UNPACKED_BYTES = 2**35
MAX_LOADED_BYTES = 2**33
# The accepted names of the samples and the labels, in lower case. Keras-style names add the split, as in `x_train`.
KEY_PAIRS = (("x", "y"), ("images", "labels"), ("data", "labels"), ("data", "target"), ("arr_0", "arr_1"))
LABEL_NAMES = ("y", "labels", "label", "targets", "target")


@dataclass(frozen=True)
class Keys:
    x: str
    y: str | None


def array_names(path: Path) -> list[str]:
    with np.load(path, allow_pickle=False) as arrays:
        return list(arrays)


def find_keys(names: list[str], split: str, allow_plain: bool = True, as_first: bool = False) -> Keys | None:
    """The names of a split's arrays, such as `x_val` and `y_val`. With `allow_plain`, `x` and `y` are tried first."""
    known = {name.lower(): name for name in reversed(names)} | {name: name for name in names}
    words = (FIRST_SPLIT_NAMES if as_first else SPLIT_NAMES)[split]
    forms = ["{}"] * allow_plain + [form for word in words for form in (f"{{}}_{word}", f"{word}_{{}}")]
    found = [
        Keys(known[f.format(x)], known.get(f.format(y))) for f in forms for x, y in KEY_PAIRS if f.format(x) in known
    ]
    keys = next((keys for keys in found if keys.y and keys.x == found[0].x), found[0] if found else None)
    if keys is None or keys.y or as_first:
        return keys
    form = next(f for f in forms if any(known.get(f.format(x)) == keys.x for x, _ in KEY_PAIRS))
    labels = [known[form.format(name)] for name in LABEL_NAMES if form.format(name) in known]
    if len(labels) > 1:
        raise LoadError(f"the labels of {keys.x} may be {' or '.join(labels)}: save the right ones as y, beside x")
    return Keys(keys.x, labels[0] if labels else None)


def read_arrays(
    path: Path, keys: Keys, max_samples: int | None, seed: int, balanced: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """The samples and their labels. If `max_samples` is given, an `x` over `SUBSAMPLE_BYTES` is subsampled."""
    with np.load(path, allow_pickle=False) as arrays:
        shape = _check_size(arrays, path, keys.x, MAX_UNPACKED_BYTES if max_samples else MAX_LOADED_BYTES)
        y = None if keys.y is None else _read_whole(arrays, path, keys.y)
        y = y[0] if y is not None and y.shape == (1, *shape[:1]) else y
        if max_samples is not None:
            with arrays.zip.open(f"{keys.x}.npy") as stream:
                if subsample := _read_subsample(stream, y, max_samples, seed, balanced):
                    return subsample
        return _read_whole(arrays, path, keys.x), y


def as_class_indices(y: np.ndarray) -> np.ndarray:
    """Convert an N x 1 column or a one-hot matrix to N class indices. Any other `y` is returned unchanged."""
    if y.ndim == 2 and y.shape[1] == 1:
        return y[:, 0]
    is_one_hot = y.ndim == 2 and y.dtype.kind in "uifb" and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all()
    return np.asarray(y.argmax(1)) if is_one_hot else y


def _read_whole(arrays: Any, path: Path, name: str) -> np.ndarray:
    _check_size(arrays, path, name, MAX_LOADED_BYTES)
    return np.asarray(arrays[name])


def _check_size(arrays: Any, path: Path, name: str, max_bytes: int) -> tuple[int, ...]:
    """Refuse an array over `max_bytes`, and return its shape. Only its header is read."""
    with arrays.zip.open(f"{name}.npy") as stream:
        shape, _, dtype = _read_header(stream)
    if (size := math.prod(shape) * dtype.itemsize) > max_bytes:
        raise LoadError(
            f"{name} in {path} unpacks to {size / 2**30:,.1f} GiB, over the limit of {max_bytes >> 30} GiB: "
            "save fewer samples"
        )
    return shape


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    return (npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0)(stream)


def _read_subsample(
    stream: IO[bytes], y: np.ndarray | None, max_samples: int, seed: int, balanced: bool
) -> tuple[np.ndarray, np.ndarray | None] | None:
    """Stream `x` in chunks and keep a random subset of its rows. None if it is small, or cannot be read by rows."""
    shape, is_fortran, dtype = _read_header(stream)
    row_bytes = max(math.prod(shape[1:]) * dtype.itemsize, 1)
    kept = max(SUBSAMPLE_BYTES // row_bytes, min(max_samples, MAX_LOADED_BYTES // row_bytes), 1)
    if not shape or shape[0] <= kept or is_fortran or dtype.kind not in "uif":
        return None
    if y is not None and y.shape[:1] != shape[:1]:
        return None
    labels = as_class_indices(y) if balanced and y is not None else None
    rows = np.sort(_balanced_shuffle(shape[0], labels, seed)[:kept])
    x, step = np.empty((kept, *shape[1:]), dtype), max(CHUNK_BYTES // row_bytes, 1)
    for start in range(0, shape[0], step):
        block = np.frombuffer(stream.read(step * row_bytes), dtype).reshape(min(step, shape[0] - start), *shape[1:])
        first, last = rows.searchsorted([start, start + step])
        x[first:last] = block[rows[first:last] - start]
    return x, None if y is None else y[rows]


def _balanced_shuffle(count: int, y: np.ndarray | None, seed: int) -> np.ndarray:
    """A random order that takes one sample of each class in turn, so that truncating it spares the rare classes."""
    shuffled = np.random.default_rng(seed).permutation(count)
    if y is None or y.size != count:
        return shuffled
    by_class = shuffled[y.ravel()[shuffled].argsort(kind="stable")]
    labels = y.ravel()[by_class]
    rank_in_class = np.empty(count, np.int64)
    rank_in_class[by_class] = np.arange(count) - labels.searchsorted(labels)
    return shuffled[rank_in_class[shuffled].argsort(kind="stable")]
