"""The latency cache: one JSON file for each processor, runtime, version, thread count and batch size."""

import contextlib
import hashlib
import json
import math
import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from amc_env.base.files import FORMAT, atomic_write

FOLDER_VARIABLE = "AMC_CACHE"


def processor() -> str:
    with contextlib.suppress(OSError, StopIteration, subprocess.SubprocessError):
        if sys.platform == "darwin":
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.processor() or platform.machine()


def machine() -> str:
    """Identifies the CPU. Its name alone is not enough, because a virtual machine often reports a generic one."""
    return f"{processor()}, {torch.backends.cpu.get_cpu_capability()}, {os.cpu_count()} threads"


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "amc-prune")
    return Path(os.environ.get(FOLDER_VARIABLE) or default)


class LatencyCache:
    """Measurements by key, stored in a file that is named for a digest of `context`, the conditions of measurement.

    Without a `context`, or if the file cannot be written, the values are only kept in memory. A damaged file or entry
    is ignored, and so is measured again. `added` counts the new measurements.
    """

    def __init__(self, context: Mapping[str, Any] | None) -> None:
        self._context, self.added = context, 0
        self._file = None if context is None else cache_folder() / f"latency-{digest((FORMAT, context))}.json"
        self.values = self._read()

    def add(self, values: Mapping[str, float]) -> None:
        self.added += len(values)
        self.values = self._read() | self.values | dict(values)  # another search may have added its own
        if self._file:
            with contextlib.suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                atomic_write(
                    self._file, json.dumps({"format": FORMAT, "context": self._context, "values": self.values})
                )

    def _read(self) -> dict[str, float]:
        try:
            stored = json.loads(self._file.read_bytes())["values"] if self._file else {}
            return {name: value for name, value in stored.items() if type(value) is float and 0 < value < math.inf}
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return {}
