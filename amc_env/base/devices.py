"""Choosing a device, moving tensors to it, and retrying when it runs out of memory."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from amc_env.errors import MEMORY_REMEDY, ChangedResultWarning, InputError, OutOfMemoryError, is_out_of_memory

CPU = torch.device("cpu")
Value = TypeVar("Value")


def find_device(name: str) -> torch.device:
    if name == "cpu":
        return CPU
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, is_present in present.items() if is_present)
    if not present[name]:
        raise InputError(f"PyTorch finds no {name} device here: check its build and the driver, or give --device cpu")
    return torch.device(name)


def to_device(value: Value, device: torch.device) -> Value:
    """`value`, a pytree, with all its tensors moved to `device`."""
    result: Any = tree_map_only(Tensor, lambda tensor: tensor.to(device), value)
    return result


def to_device_of(index: Tensor, values: Tensor) -> Tensor:
    """Move `index`, computed on the CPU, to the device of `values`. On CUDA this does not synchronise."""
    return index if values.is_cpu else index.to(values.device, non_blocking=values.device.type != "mps")


def retry_on_oom(attempt: Callable[[int], Value], size: int, min_size: int = 1, what: str | None = None) -> Value:
    """`attempt(size)`, with the size halved for as long as the device runs out of memory.

    If a smaller size changes the result, `what` names the work, and a warning says so.
    """
    while True:
        try:
            return attempt(size)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if size <= min_size:
            raise OutOfMemoryError(f"the device lacks the memory for a batch of {size}: {MEMORY_REMEDY}")
        size = max(size // 2, min_size)
        if what:
            message = f"{what} ran out of memory, and goes on with {size:,} samples: the result may be less accurate"
            warnings.warn(message, ChangedResultWarning, stacklevel=1)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has native bfloat16. Emulated bfloat16 is far slower than float32.

    This reads feature flags, because a timing could choose differently from one run to the next.
    """
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextlib.contextmanager
def num_threads(count: int) -> Iterator[None]:
    """Use `count` threads inside the block. Afterwards, restore the thread count and the CPU's random state."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(before)
