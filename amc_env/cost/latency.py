"""Measured latency, for the table at the end of a run."""

import statistics
import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn

WARM_UP = 2
LEAST_ROUNDS = 5
MOST_ROUNDS = 100
SECONDS = 1.0


@torch.inference_mode()
def measure_latencies(models: Sequence[nn.Module], *inputs: Tensor) -> list[float]:
    """Each model's median milliseconds for `inputs` on one thread. They take turns, so noise falls on all alike."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        rounds: list[list[float]] = []
        deadline = time.perf_counter() + SECONDS
        while len(rounds) < WARM_UP + LEAST_ROUNDS or (time.perf_counter() < deadline and len(rounds) < MOST_ROUNDS):
            rounds.append([_milliseconds(model, [x.clone() for x in inputs]) for model in models])
    finally:
        torch.set_num_threads(threads)
    return [statistics.median(times) for times in zip(*rounds[WARM_UP:], strict=True)]


def _milliseconds(model: nn.Module, inputs: list[Tensor]) -> float:
    start = time.perf_counter()
    model(*inputs)
    return 1000 * (time.perf_counter() - start)
