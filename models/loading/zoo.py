"""The built-in networks, by name."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn

from models.data.preprocessing import Preprocessing
from models.errors import LoadError
from models.loading.checkpoints import Checkpoint, load_weights_
from models.names import CIFAR_DEPTHS
from models.networks.mobilenet import MobileNet
from models.networks.resnet import ResNet
from models.networks.vgg import VGG

EMBEDDED = Path(__file__).parents[1] / "embedded"
EMBEDDED_DATA = EMBEDDED / "fashion-mnist"
FASHION_MNIST = Preprocessing((0.286,), (0.353,), (28, 28))
# The public CIFAR ResNet checkpoints were trained with ImageNet's statistics, not CIFAR's own.
CIFAR = Preprocessing((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), (32, 32))


@dataclass(frozen=True)
class Architecture:
    """`build(in_channels, num_classes)` makes the network. Only the bundled networks have `weights` and `data`."""

    build: Callable[[int, int], nn.Module]
    preprocessing: Preprocessing
    weights: Path | None = None
    data: Path | None = None
    first_weight: str = "conv1.weight"

    def load(self, checkpoint: Checkpoint, num_classes: int | None = None) -> nn.Module:
        """The trained network in evaluation mode. Its input channels and classes are read from the checkpoint."""
        model = self.build(self.in_channels(checkpoint), num_classes or self.classes(checkpoint))
        load_weights_(model, checkpoint)
        return model.eval()

    def classes(self, checkpoint: Checkpoint) -> int:
        return checkpoint.size("linear.weight", 0) or 10

    def in_channels(self, checkpoint: Checkpoint) -> int:
        return checkpoint.size(self.first_weight, 1) or len(self.preprocessing.mean)


def _embedded(name: str, build: Callable[[int, int], nn.Module], first: str = "conv1.weight") -> Architecture:
    return Architecture(build, FASHION_MNIST, EMBEDDED / f"{name}.safetensors", EMBEDDED_DATA, first)


ARCHITECTURES = {
    "resnet": _embedded("resnet", partial(ResNet, blocks=2, stages=((32, 2), (64, 2)), shortcut="project")),
    "mobilenet": _embedded("mobilenet", MobileNet),
    "vgg": _embedded("vgg", VGG, first="features.0.weight"),
    **{f"resnet{depth}": Architecture(partial(ResNet, blocks=(depth - 2) // 6), CIFAR) for depth in CIFAR_DEPTHS},
    "plain20": Architecture(partial(ResNet, blocks=3, shortcut="none"), CIFAR),
}


def find_architecture(name: str) -> Architecture:
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    nearest = difflib.get_close_matches(name.lower(), ARCHITECTURES, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    raise LoadError(
        f"unknown model {name!r}: {hint}The built-in models are {', '.join(ARCHITECTURES)}; "
        "for any other, give torchvision:NAME, timm:NAME, hf:NAME or FILE.py:FUNCTION"
    )
