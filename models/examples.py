"""The embedded networks with their images, to try the library without files of one's own."""

from torch import Tensor, nn

from models.data.datasets import load_splits
from models.errors import LoadError
from models.loading.checkpoints import read_checkpoint
from models.loading.zoo import ARCHITECTURES


def load_example(name: str = "resnet") -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    """A trained network, "resnet", "mobilenet" or "vgg", and its normalised training images with their labels."""
    embedded = {key: each for key, each in ARCHITECTURES.items() if each.weights}
    if name not in embedded:
        raise LoadError(f"there is no example {name!r}: give one of {', '.join(embedded)}")
    architecture = embedded[name]
    assert architecture.weights and architecture.data
    images = load_splits(architecture.data).train
    assert images.y is not None
    return architecture.load(read_checkpoint(architecture.weights)), (architecture.preprocessing(images.x), images.y)
