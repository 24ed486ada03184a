"""Private random state for Stable-Baselines3, which draws from PyTorch's, NumPy's and Python's global generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


class PrivateRandomness:
    """Inside `in_use`, the global generators hold this object's state. The caller's state is restored afterwards."""

    def __init__(self, seed: int) -> None:
        self._torch = torch.Generator().manual_seed(seed).get_state()
        self._numpy = np.random.RandomState(seed).get_state()
        self._python = random.Random(seed).getstate()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        previous = torch.get_rng_state(), np.random.get_state(), random.getstate()
        torch.set_rng_state(self._torch)
        np.random.set_state(self._numpy)
        random.setstate(self._python)
        self._torch, self._numpy, self._python = previous
