"""Refusing a network that is too large for this machine, before its weights are downloaded or read."""

import contextlib
import os
from pathlib import Path

from models.errors import LoadError

# A search holds about this many float32 copies of the weights, beside its activations and the libraries.
COPIES = 8
FIXED_BYTES = 3 * 10**9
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
