"""Measure a pruned network's accuracy and MACs with plain PyTorch, independently of the code that pruned it."""

import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from amc_env.errors import InputError
from experiments.benchmarks import densenet
from experiments.cli.source import Source, load
from models.data.datasets import NormalisedImages
from models.loading.zoo import ARCHITECTURES

BATCH = 125
PASS_IMAGES = 10_000
Network = Callable[[Tensor], Tensor]


def is_bundled(name: str) -> bool:
    return name in ARCHITECTURES and ARCHITECTURES[name].weights is not None


def source_of(name: str, folder: Path | None) -> Source:
    if is_bundled(name):
        return Source(name)
    checkpoint = f"{name}.pth" if name == "densenet100" else f"{name}.th"
    files = [Path("checkpoints", checkpoint), Path("cifar10", "train.npz"), Path("cifar10", "test.npz")]
    if folder is None or not all((folder / file).is_file() for file in files):
        raise InputError(f"{name} needs its data: give --data a folder with {', '.join(map(str, files))}")
    if name == "densenet100":
        return Source(
            f"{densenet.__name__}:DenseNet", folder / files[0], str(folder / "cifar10"), densenet.MEAN, densenet.STD
        )
    return Source(name, folder / files[0], str(folder / "cifar10"))


def flops(model: Network, x: Tensor) -> int:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # it misses a fused attention
        model(x)
    return counter.get_total_flops()


@torch.no_grad()
def accuracy(model: Network, x: Tensor, y: Tensor) -> float:
    return 100 * int((torch.cat([model(batch).argmax(1) for batch in x.split(BATCH)]) == y).sum()) / len(y)


class ReferenceEvaluator:
    """Measures pruned copies of one network on its test split. Accuracies are in per cent.

    `original_accuracy` is that of the unpruned network. `test_pass_seconds` is the time that it takes for 10,000
    images, which the benchmarks use as a unit of time that depends little on the machine.
    """

    def __init__(self, source: Source) -> None:
        loaded = load(source)
        assert isinstance(loaded.test, NormalisedImages)
        self._model = loaded.model
        self._x, self._y = loaded.test[torch.arange(len(loaded.test))]
        accuracy(self._model, self._x[:BATCH], self._y[:BATCH])  # warm-up: the first call builds kernels
        start = time.perf_counter()
        self.original_accuracy = self.accuracy(self._model)
        self.test_pass_seconds = (time.perf_counter() - start) * PASS_IMAGES / len(self._y)

    def accuracy(self, model: Network) -> float:
        return accuracy(model, self._x, self._y)

    def macs(self, model: Network) -> float:
        """In per cent of the unpruned network's MACs."""
        return 100 * flops(model, self._x[:2]) / flops(self._model, self._x[:2])


reference_for = cache(ReferenceEvaluator)
