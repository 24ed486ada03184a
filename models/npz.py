"""Reading `x` and `y` from an `.npz` file, without holding more of a large `x` than is needed."""

import math
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

# Of an `x` beyond this size, a random part is kept: this much, or the samples wanted if they are more.
KEPT_BYTES = 2**27
READ_BYTES = 2**24


def read_arrays(path: Path, most: int | None, seed: int) -> tuple[list[str], np.ndarray | None, np.ndarray | None]:
    """The file's names, `x` and `y`. Given the `most` samples that will be drawn, the others may be left out."""
    with np.load(path, allow_pickle=False) as arrays:
        names, y = list(arrays), arrays.get("y")
        if most is not None and "x.npy" in arrays.zip.namelist():
            with arrays.zip.open("x.npy") as stream:
                if part := _read_part(stream, y, most, seed):
                    return names, *part
        return names, arrays.get("x"), y


def _read_part(
    stream: IO[bytes], y: np.ndarray | None, most: int, seed: int
) -> tuple[np.ndarray, np.ndarray | None] | None:
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    row_bytes = max(math.prod(shape[1:]) * dtype.itemsize, 1)
    kept = max(KEPT_BYTES // row_bytes, most)
    if not shape or shape[0] <= kept or is_fortran or dtype.kind not in "uif":
        return None
    if y is not None and y.shape[:1] != shape[:1]:
        return None
    rows = np.sort(_balanced_shuffle(shape[0], y, seed)[:kept])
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
