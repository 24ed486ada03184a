"""CIFAR and Fashion-MNIST, from a folder that torchvision has downloaded them to."""

from pathlib import Path

import numpy as np

from models.data.datasets import Images, Splits, as_images
from models.errors import LoadError
from models.names import PUBLIC_DATA


def load_public(name: str, root: Path) -> Splits:
    from torchvision import datasets  # imported lazily, because it takes a second

    def split(train: bool) -> Images:
        try:
            # CIFAR's files are pickles, but torchvision opens them only if their checksums are the published ones.
            data = getattr(datasets, PUBLIC_DATA[name])(str(root), train=train)
        except (RuntimeError, OSError) as error:
            fetch = f"import torchvision; torchvision.datasets.{PUBLIC_DATA[name]}({str(root)!r}, download=True)"
            raise LoadError(f'{root} has no intact copy of {name}: download it with python -c "{fetch}"') from error
        return as_images(np.asarray(data.data), np.asarray(data.targets), root)

    return Splits(split(train=True), None, split(train=False))
