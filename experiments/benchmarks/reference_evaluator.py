"""Judging a finished network by plain PyTorch, with none of the code that made it."""

import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from amc_env.errors import InputError
from experiments.cli.source import Source, load
from models.data.datasets import NormalisedImages
from models.loading.zoo import ARCHITECTURES

BATCH = 125
PASS_IMAGES = 10_000
Network = Callable[[Tensor], Tensor]


def source_of(name: str, folder: Path | None) -> Source:
    if ARCHITECTURES[name].weights:
        return Source(name)
    files = [Path("checkpoints", f"{name}.th"), Path("cifar10", "train.npz"), Path("cifar10", "test.npz")]
    if folder is None or not all((folder / file).is_file() for file in files):
        raise InputError(f"{name} needs its data: give --data a folder with {', '.join(map(str, files))}")
    return Source(name, folder / files[0], str(folder / "cifar10"))


def flops(model: Network, x: Tensor) -> int:
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


@torch.no_grad()
def accuracy(model: Network, x: Tensor, y: Tensor) -> float:
    return 100 * int((torch.cat([model(batch).argmax(1) for batch in x.split(BATCH)]) == y).sum()) / len(y)


class Referee:
    """`original` is the unpruned network's test accuracy, and `test_pass` its seconds for 10,000 images."""

    def __init__(self, source: Source) -> None:
        loaded = load(source)
        assert isinstance(loaded.test, NormalisedImages)
        self._model = loaded.model
        self._x, self._y = loaded.test[torch.arange(len(loaded.test))]
        accuracy(self._model, self._x[:BATCH], self._y[:BATCH])  # the first call builds kernels
        start = time.perf_counter()
        self.original = self.accuracy(self._model)
        self.test_pass = (time.perf_counter() - start) * PASS_IMAGES / len(self._y)

    def accuracy(self, model: Network) -> float:
        return accuracy(model, self._x, self._y)

    def macs(self, model: Network) -> float:
        return 100 * flops(model, self._x[:2]) / flops(self._model, self._x[:2])


referee_of = cache(Referee)
