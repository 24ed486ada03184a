"""Refusing a network that is too large for this machine, before it is loaded or run."""

import contextlib
import copy
import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._pytree import tree_leaves

from models.errors import LoadError

# A search holds about this many float32 copies of the weights, beside its activations and the libraries.
COPIES = 9
FIXED_BYTES = 3 * 10**9
# The analysis runs two samples, and holds about three tensors of the largest activation's size for each.
LIVE_ACTIVATIONS = 6
LARGE_INPUT = 2**22
# A container's limit, under cgroups version 2 and version 1.
LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def memory_bytes() -> int | None:
    """The memory that this process may use, or None if the system does not tell."""
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in LIMIT_FILES:
        with contextlib.suppress(ValueError, OSError):  # without a limit, the file reads "max"
            limits.append(int(file.read_text()))
    return min(limits, default=None)


def check_memory(name: str, parameters: int) -> None:
    needed, present = COPIES * 4 * parameters + FIXED_BYTES, memory_bytes()
    if present is not None and needed > present:
        raise LoadError(
            f"{name} has {parameters / 1e6:,.0f} million parameters, so pruning it needs about {needed / 1e9:,.1f} GB "
            f"of memory, and this machine has {present / 1e9:,.1f} GB: use a larger machine, or a smaller model"
        )


def check_input_memory(model: nn.Module, shape: tuple[int, ...]) -> None:
    """Refuse an input on which the analysis would not fit. The network runs on shapes alone, with no values."""
    if math.prod(shape) < LARGE_INPUT or (present := memory_bytes()) is None:
        return
    sizes: list[int] = []

    def record(module: nn.Module, inputs: Any, output: Any) -> None:
        sizes.extend(leaf.nbytes for leaf in tree_leaves(output) if isinstance(leaf, Tensor))

    with contextlib.suppress(Exception), torch.no_grad(), register_module_forward_hook(record):  # it may read values
        copy.deepcopy(model).to("meta")(torch.zeros(shape, device="meta"))
    if (needed := LIVE_ACTIVATIONS * max(sizes, default=0) + FIXED_BYTES) > present:
        raise LoadError(
            f"on an input of {shape[-2]:,} x {shape[-1]:,} the network needs about {needed / 1e9:,.0f} GB of memory, "
            f"and this machine has {present / 1e9:,.1f} GB: give a smaller --input-size"
        )
