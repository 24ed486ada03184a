import pathlib

import pytest
import torch

from models.data.datasets import load_splits
from models.errors import LoadError
from models.loading.checkpoints import read_checkpoint
from models.loading.zoo import ARCHITECTURES, EMBEDDED, EMBEDDED_DATA, find_architecture
from tests.networks import counted_params

PUBLIC_FILES = pathlib.Path(__file__).parents[4] / "shared" / "data"


def accuracy(architecture, weights, images, count=None):
    model = architecture.load(read_checkpoint(weights))
    with torch.no_grad():
        predictions = [model(architecture.preprocessing(x)).argmax(1) for x in images.x[:count].split(250)]
    return (torch.cat(predictions) == images.y[:count]).float().mean()


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "vgg"])
def test_the_embedded_networks_reach_91_percent(name):
    assert accuracy(ARCHITECTURES[name], ARCHITECTURES[name].weights, load_splits(EMBEDDED_DATA).test) >= 0.91


def test_the_embedded_files_are_small_and_their_splits_are_disjoint():
    assert sum(file.stat().st_size for file in EMBEDDED.rglob("*") if file.is_file()) < 10e6
    parts = [{image.numpy().tobytes() for image in part.x} for part in load_splits(EMBEDDED_DATA).present()]
    assert len(set.union(*parts)) == sum(map(len, parts)) == 7000


@pytest.mark.skipif(not PUBLIC_FILES.exists(), reason="needs the public CIFAR-10 checkpoints")
@pytest.mark.parametrize("name", ["resnet20", "resnet56"])
def test_the_public_checkpoints_load_as_published(name):
    images = load_splits(PUBLIC_FILES / "cifar10/train.npz").train
    assert accuracy(ARCHITECTURES[name], PUBLIC_FILES / f"checkpoints/{name}.th", images, 250) > 0.98


@pytest.mark.parametrize(
    ("name", "millions"), [("plain20", 0.27), ("resnet32", 0.46), ("resnet44", 0.66), ("resnet110", 1.73)]
)
def test_the_cifar_networks_have_their_known_sizes(name, millions):
    assert round(counted_params(ARCHITECTURES[name].build(3, 10)) / 1e6, 2) == millions


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(LoadError, match="did you mean 'resnet56'"):
        find_architecture("ResNet-56")
