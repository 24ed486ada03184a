from pathlib import Path

import numpy as np
import pytest
import torch

from models.data import npz
from models.data.datasets import load_splits
from models.errors import LoadError
from models.loading.zoo import ARCHITECTURES

RESNET20 = ARCHITECTURES["resnet20"]
X, Y = np.random.default_rng(0).integers(256, size=(12, 8, 8), dtype=np.uint8), np.arange(12) % 3
ARRAYS = {
    "keras": {"x_train": X, "y_train": Y, "x_test": X[:4], "y_test": Y[:4]},
    "capitals": {"X": X[..., None], "y": Y[:, None]},
    "one-hot": {"images": X[:, None], "labels": np.eye(3, dtype=np.float32)[Y]},
    "unnamed": {"arr_0": X, "arr_1": Y.astype(np.float64)},
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_common_array_names_and_label_formats_are_read(kind, tmp_path):
    np.savez_compressed(tmp_path / "data.npz", **ARRAYS[kind])
    splits = load_splits(tmp_path / "data.npz", max_samples=100)
    assert np.array_equal(splits.train.x, X[:, None]) and splits.train.y.tolist() == Y.tolist()
    assert splits.validation is None and (len(splits.test.x) == 4 if kind == "keras" else splits.test is None)


def test_channel_order_and_dtype_do_not_change_the_result(tmp_path):
    x, y = np.random.default_rng(0).integers(256, size=(5, 3, 32, 32), dtype=np.uint8), np.arange(5)
    last = x.transpose(0, 2, 3, 1)
    for images, labels in [(x, y), (last, y[:, None]), (last / 255, y * 1.0), (x.astype(np.int64), y)]:
        np.savez(tmp_path / "data.npz", x=images, y=labels)
        read = load_splits(tmp_path / "data.npz").train
        mean, std = (np.reshape(v, (3, 1, 1)) for v in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
        np.testing.assert_allclose(RESNET20.preprocessing(read.x), (x / 255 - mean) / std, atol=1e-5)
        assert read.y.tolist() == y.tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": np.zeros((2, 4, 4))}, "holds pictures, not x and y"),
        ({"x": np.zeros((2, 4, 4)), "y": [0]}, "2 images and 1 labels"),
        ({"x": np.full((1, 4, 4), np.nan), "y": [0]}, "NaN"),
        ({"x": np.zeros((1, 16)), "y": [0]}, "shape"),
        ({"x": np.zeros((1, 4, 4)), "y": ["cat"]}, "class indices"),
        ({"x": np.zeros((1, 4, 4)), "y": [-1]}, "class indices"),
    ],
)
def test_bad_arrays_are_refused(arrays, message, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(LoadError, match=message):
        load_splits(tmp_path / "data.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_array_is_subsampled_by_class_together_with_its_labels(save, tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "SUBSAMPLE_BYTES", 100 * 48)
    monkeypatch.setattr(npz, "CHUNK_BYTES", 70 * 48)
    y = (np.arange(1000) // 10).clip(max=10) + (np.arange(1000) == 500)  # ten rare classes, a common one, a singleton
    for split in ("train", "test"):
        save(tmp_path / split, x=np.broadcast_to(y.astype(np.uint8)[:, None, None, None], (1000, 4, 4, 3)), y=y)
    splits = load_splits(tmp_path, max_samples=160)
    assert splits.train.x.shape == (160, 3, 4, 4) and len(splits.test.x) == len(load_splits(tmp_path).train.x) == 1000
    assert torch.equal(splits.train.x[:, 2, 3, 3].long(), splits.train.y)
    assert splits.train.y.bincount().tolist() == [10] * 10 + [59, 1]


def test_an_unbalanced_subsample_keeps_the_class_proportions(tmp_path, monkeypatch):
    y = np.array([0] * 36 + [1] * 4)
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=X[y.repeat(50)], y=y.repeat(50))
    monkeypatch.setattr("models.data.npz.SUBSAMPLE_BYTES", 1)
    assert 0.05 < load_splits(Path("data.npz"), max_samples=400, balanced=False).train.y.float().mean() < 0.15
