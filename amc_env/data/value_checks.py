"""Checks of the samples' values: NaN, no-data markers, and data that is nearly constant."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from amc_env.data.batch import Batch
from amc_env.data.padding import is_additive_mask
from amc_env.data.sizes import by_size
from amc_env.errors import InputError, SuspectDataWarning

# The square of a larger number overflows float32.
HUGE = 1e19
# Samples that differ from each other by less than this share of their size are nearly constant.
MIN_VARIATION = 0.01
CHECKED_SAMPLES = 256


def check_finite(samples: Batch, what: str) -> None:
    may_have_mask = len(samples.tensors) > 1
    if not all(x.isfinite().all() or (may_have_mask and is_additive_mask(x)) for x in _floats(samples)):
        raise InputError(f"{what} holds NaN or infinite values: remove those samples")


def has_huge_values(samples: Batch) -> bool:
    return any(tensor.abs().max() > HUGE for tensor in _floats(samples))


def overflow(samples: Batch) -> InputError:
    """The error for a network whose values overflow on `samples`."""
    if not has_huge_values(samples):
        return InputError("the network's outputs are not finite: check the data and the weights for NaN")
    value = max((float(tensor.flatten()[tensor.abs().argmax()]) for tensor in _floats(samples)), key=abs)
    return InputError(
        f"the data holds the value {value:.2g}, on which the network overflows: if it marks missing data, replace it "
        "as you did for training"
    )


def warn_if_nearly_constant(samples: Batch) -> None:
    floats = [tensor.float() for tensor in samples[:CHECKED_SAMPLES].tensors if tensor.is_floating_point()]
    is_all_floats = len(samples) > 1 and samples.sizes is None and len(floats) == len(samples.tensors)
    if is_all_floats and all((x - x[:1]).abs().max() <= MIN_VARIATION * x.abs().max() for x in floats):
        warnings.warn(
            "the calibration samples are nearly all the same, so the search cannot tell what pruning loses: check how "
            "they are read and scaled (--bit-depth, --mean, --std)",
            SuspectDataWarning,
            stacklevel=1,
        )


def _floats(samples: Batch) -> Iterator[Tensor]:
    return (x for _, chunk in by_size(samples, 64) for x in chunk.tensors if torch.is_floating_point(x) and x.numel())
