"""Timing on a noisy machine.

The functions being compared, the *subjects*, are interleaved: each *round* runs every one of them, so that a slowdown
of the machine affects all alike.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amc_env.data.batch import Batch

# Runs its subject once, and returns the milliseconds.
Timed = Callable[[], float]
WARM_UP = 2
MIN_ROUNDS = 5
MAX_ROUNDS = 400
# A call shorter than this is made twice in each round. The first only warms the CPU caches, and is discarded.
SHORT_MS = 20.0
# To estimate the spread, the rounds are split into this many consecutive windows.
WINDOWS = 5
TARGET_SPREAD = 0.02
MAX_ATTEMPTS = 4
NO_INPUTS = Batch(())


@dataclass(frozen=True)
class Timing:
    """A subject's time relative to a reference's.

    `share` is the median over the rounds of subject / reference. `spread` is the standard deviation of that median
    between windows of rounds, divided by `share`.
    """

    share: float
    reference_ms: float
    spread: float

    @property
    def ms(self) -> float:
        return self.share * self.reference_ms

    @classmethod
    def of(cls, reference: np.ndarray, subject: np.ndarray) -> "Timing":
        """The arrays hold the milliseconds of each round. Medians are robust to rounds that were interrupted."""
        shares = subject / reference
        medians = [np.median(window) for window in np.array_split(shares, min(WINDOWS, len(shares)))]
        return cls(float(np.median(shares)), float(np.median(reference)), float(np.std(medians) / np.median(shares)))


def timed(function: Callable[..., Any], *inputs: Any, wait: Callable[[], None] = lambda: None) -> Timed:
    """Time `function(*inputs)` by the wall clock. `wait` must block until the device has finished its work."""
    return _timed_on_cpu(function, Batch(inputs), wait)


def timed_on(device: torch.device, function: Callable[..., Any], inputs: Batch = NO_INPUTS) -> Timed:
    """Time `function` on `device`. A GPU is timed by its events, because a call returns before its work is done."""
    if device.type == "cpu":
        return _timed_on_cpu(function, inputs, lambda: None)
    inputs = inputs.to(device)

    def run() -> float:
        copies = inputs.map(Tensor.clone)
        start, end = (getattr(torch, device.type).Event(enable_timing=True) for _ in range(2))
        torch.accelerator.synchronize()
        start.record()
        copies.feed(function)
        end.record()
        torch.accelerator.synchronize()
        return float(start.elapsed_time(end))

    return run


def _timed_on_cpu(function: Callable[..., Any], inputs: Batch, wait: Callable[[], None]) -> Timed:
    def run() -> float:
        copies = inputs.map(Tensor.clone)  # `forward` may write into its input
        wait()
        start = time.perf_counter()
        copies.feed(function)
        wait()
        return 1000 * (time.perf_counter() - start)

    return run


@torch.no_grad()
def time_interleaved(subjects: Sequence[Timed], seconds: float) -> np.ndarray:
    """Run the subjects in turn for about `seconds`. Returns milliseconds, with shape (rounds, subjects)."""
    is_short = [min(subject() for _ in range(WARM_UP)) < SHORT_MS for subject in subjects]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < MIN_ROUNDS or (time.perf_counter() < deadline and len(rounds) < MAX_ROUNDS):
        rounds.append(
            [[subject() for _ in range(1 + short)][-1] for subject, short in zip(subjects, is_short, strict=True)]
        )
    return np.array(rounds)


def compare(reference: Timed, subject: Timed, seconds: float, until_stable: bool = True) -> Timing:
    """Measure for `seconds`. With `until_stable`, add further rounds while the spread is above `TARGET_SPREAD`."""
    rounds = np.zeros((0, 2))
    for _ in range(MAX_ATTEMPTS if until_stable else 1):
        rounds = np.concatenate([rounds, time_interleaved([reference, subject], seconds)])
        timing = Timing.of(*rounds.T)
        if timing.spread <= TARGET_SPREAD:
            break
    return timing
