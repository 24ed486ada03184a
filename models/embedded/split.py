"""Split Fashion-MNIST into the bundled networks' training set and the sample that ships with them.

    python -m models.embedded.split IDX_FOLDER TRAINING_FOLDER

The two never overlap: training uses the official training set, and the sample comes from the official test set.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

from models.loading.zoo import EMBEDDED_DATA

TRAINING_PER_CLASS = {"val": 200, "train": 5800}
EMBEDDED_PER_CLASS = {"train": 200, "val": 200, "test": 300}


def read_idx(folder: Path, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    images = gzip.decompress((folder / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


def write_parts(x: np.ndarray, y: np.ndarray, per_class: dict[str, int], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    by_class = [np.flatnonzero(y == label) for label in np.unique(y)]
    start = 0
    for name, count in per_class.items():
        chosen = np.sort(np.concatenate([indices[start : start + count] for indices in by_class]))
        np.savez_compressed(folder / f"{name}.npz", x=x[chosen], y=y[chosen].astype(np.int64))
        start += count


def main() -> None:
    parser = argparse.ArgumentParser(description="Split Fashion-MNIST for the bundled networks.")
    parser.add_argument("source", type=Path, help="the folder with the four idx .gz files")
    parser.add_argument("training", type=Path, help="where to write the training set")
    arguments = parser.parse_args()
    try:
        training, held_out = read_idx(arguments.source, "train"), read_idx(arguments.source, "t10k")
    except OSError as error:
        parser.exit(2, f"error: {error}: install Debian's dataset-fashion-mnist, or give the idx files' folder\n")
    write_parts(*training, TRAINING_PER_CLASS, arguments.training)
    write_parts(*held_out, EMBEDDED_PER_CLASS, EMBEDDED_DATA)


if __name__ == "__main__":
    main()
