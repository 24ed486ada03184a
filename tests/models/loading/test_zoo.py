import argparse
import pathlib

import numpy as np
import pytest
import torch

from models.data import npz
from models.data.datasets import load_splits
from models.errors import LoadError
from models.loading.checkpoints import read_checkpoint
from models.loading.zoo import ARCHITECTURES, EMBEDDED, EMBEDDED_DATA, find_architecture
from tests.networks import counted_params

RESNET20 = ARCHITECTURES["resnet20"]
SHARED = pathlib.Path(__file__).parents[4] / "shared" / "data"


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def accuracy(architecture, weights, images, count=None):
    model = architecture.load(read_checkpoint(weights))
    with torch.no_grad():
        guesses = [model(architecture.preprocessing(x)).argmax(1) for x in images.x[:count].split(250)]
    return (torch.cat(guesses) == images.y[:count]).float().mean()


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "vgg"])
def test_the_embedded_networks_reach_91_percent(name):
    assert accuracy(ARCHITECTURES[name], ARCHITECTURES[name].weights, load_splits(EMBEDDED_DATA).test) >= 0.91


def test_the_embedded_default_is_small_and_its_parts_are_disjoint():
    assert sum(file.stat().st_size for file in EMBEDDED.rglob("*") if file.is_file()) < 10e6
    parts = [{image.numpy().tobytes() for image in part.x} for part in load_splits(EMBEDDED_DATA).present()]
    assert len(set.union(*parts)) == sum(map(len, parts)) == 7000


@pytest.mark.skipif(not SHARED.exists(), reason="needs the public CIFAR-10 checkpoints")
@pytest.mark.parametrize("name", ["resnet20", "resnet56"])
def test_the_public_checkpoints_load_as_published(name):
    images = load_splits(SHARED / "cifar10/train.npz").train
    assert accuracy(ARCHITECTURES[name], SHARED / f"checkpoints/{name}.th", images, 250) > 0.98


@pytest.mark.parametrize(
    ("name", "millions"), [("plain20", 0.27), ("resnet32", 0.46), ("resnet44", 0.66), ("resnet110", 1.73)]
)
def test_the_cifar_networks_have_their_known_sizes(name, millions):
    assert round(counted_params(ARCHITECTURES[name].build(3, 10)) / 1e6, 2) == millions


def test_a_training_checkpoint_loads_and_sets_the_classes(tmp_path):
    model = RESNET20.build(3, 7)
    weights = {f"module._orig_mod.{k}": v for k, v in model.state_dict().items() if "num_batches" not in k}
    extras = {"best": np.float64(0.9), "args": argparse.Namespace(data=pathlib.Path("cifar"))}
    torch.save({"state_dict": weights, **extras}, tmp_path / "model.th")
    torch.testing.assert_close(RESNET20.load(read_checkpoint(tmp_path / "model.th")).state_dict(), model.state_dict())


def test_a_pickle_is_never_run(tmp_path):
    torch.save({"state_dict": Trap(tmp_path / "ran")}, tmp_path / "model.pt")
    np.savez(tmp_path / "data.npz", x=np.array([Trap(tmp_path / "ran")]), y=[0])
    with pytest.raises(LoadError, match="pickled"):
        read_checkpoint(tmp_path / "model.pt")
    with pytest.raises(LoadError, match="not a readable"):
        load_splits(tmp_path / "data.npz")
    assert not (tmp_path / "ran").exists()


def test_another_networks_checkpoint_names_the_first_mismatches(tmp_path):
    torch.save(RESNET20.build(3, 10).state_dict(), tmp_path / "model.pt")
    with pytest.raises(LoadError, match=r"layer1.3.conv1.weight is missing.* and \d+ more"):
        ARCHITECTURES["resnet32"].load(read_checkpoint(tmp_path / "model.pt"))


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "a.npz"])
@pytest.mark.parametrize("content", [b"", b"not weights", b"PK\x03\x04 cut short"])
def test_damaged_files(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LoadError, match=name):
        (load_splits if name.endswith("npz") else read_checkpoint)(tmp_path / name)


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(LoadError, match="did you mean 'resnet56'"):
        find_architecture("ResNet-56")


def test_array_layouts_give_one_result(tmp_path):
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
def test_bad_arrays(arrays, message, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(LoadError, match=message):
        load_splits(tmp_path / "data.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_of_a_large_array_only_a_part_is_held_with_its_own_labels(save, tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "KEPT_BYTES", 100 * 48)
    monkeypatch.setattr(npz, "READ_BYTES", 70 * 48)
    y = (np.arange(1000) // 10).clip(max=10) + (np.arange(1000) == 500)  # ten rare classes, a common one, a lone image
    for split in ("train", "test"):
        save(tmp_path / split, x=np.broadcast_to(y.astype(np.uint8)[:, None, None, None], (1000, 4, 4, 3)), y=y)
    splits = load_splits(tmp_path, most=160)
    assert splits.train.x.shape == (160, 3, 4, 4) and len(splits.test.x) == len(load_splits(tmp_path).train.x) == 1000
    assert torch.equal(splits.train.x[:, 2, 3, 3].long(), splits.train.y)
    assert splits.train.y.bincount().tolist() == [10] * 10 + [59, 1]
