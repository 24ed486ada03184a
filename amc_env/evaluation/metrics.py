"""A network's `Score`, test accuracy, and calling the user's own metric."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from amc_env.base.copying import set_mode_
from amc_env.base.outputs import output_tensors
from amc_env.data.reading import BATCH_SIZE, Data, Reader
from amc_env.data.sizes import by_size
from amc_env.errors import InputError, MetricError

Metric = Callable[[nn.Module], float]
# Large samples are run in batches of at most this size, since activations take many times the input's memory.
BATCH_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Score:
    """`accuracy` is the user's metric if there is one, else the task's. It is None if there is neither."""

    accuracy: float | None
    divergence: float


def call_user_metric_(metric: Metric, model: nn.Module) -> float:
    """`metric(model)` in evaluation mode. Pass a copy, because the user's function may change the module."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # so that a metric that draws samples draws the same for every network
        return as_finite_number(metric(set_mode_(model, False)), "the metric")


def as_finite_number(value: Any, source: str) -> float:
    value = value.item() if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1 else value
    if not isinstance(value, Real) or not math.isfinite(value):
        raise MetricError(f"{source} returned {value!r:.60}: return one finite number, higher for a better network")
    return float(value)


@torch.no_grad()
def measure_accuracy(
    classifier: Callable[..., Any], data: Data, output: int = 0, batch_size: int = BATCH_SIZE
) -> float:
    """Top-1 accuracy of the tensor number `output`, over all of `data`. It is streamed, and may exceed the memory."""
    correct = total = 0
    with torch.random.fork_rng(devices=[]):
        for batch in Reader.of(data):
            for _, part in by_size(batch, max(min(BATCH_BYTES // batch.sample_bytes, batch_size), 1)):
                scores = output_tensors(part.at_least_two().feed(classifier))[output][: len(part)]
                correct += int(scores.argmax(1).cpu().eq(part.target).sum())
            total += len(batch)
    return correct / total


def check_labels(labels: Tensor, classes: int) -> None:
    low, high = int(labels.min()), int(labels.max())
    if low < 0 or high >= classes:
        raise InputError(
            f"the labels run from {low} to {high} but the network has {classes} classes: "
            f"give class indices from 0 to {classes - 1}, and the data that it was trained for"
        )
