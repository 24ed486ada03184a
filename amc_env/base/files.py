"""What all stored files share: a format version, and atomic writes."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from amc_env.errors import InputError

# A file is written with the lowest version that can hold its content. Packed sparse weights need version 2, and so
# does an agent that observes the measured error.
FORMAT = 1
SPARSE_FORMAT = AGENT_FORMAT = NEWEST_FORMAT = 2


def atomic_write(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def read_tensors(path: Path, key: str) -> tuple[dict[str, Tensor], Any]:
    """A safetensors file's tensors, and the JSON under `key` in its metadata.

    The tensors are copies, because Windows cannot replace a file while it is mapped into memory.
    """
    with safe_open(path, "pt") as stored:
        metadata = json.loads((stored.metadata() or {})[key])
        return {name: stored.get_tensor(name).clone() for name in stored.keys()}, metadata  # noqa: SIM118


def check_format(version: Any, path: Path) -> None:
    if not isinstance(version, int) or not 1 <= version <= NEWEST_FORMAT:
        raise InputError(
            f"{path} has format {version!r} and this amc-prune reads up to {NEWEST_FORMAT}: upgrade amc-prune"
        )
