"""A folder that one process writes at a time, and the digests that tell whether its inputs are still the same."""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from amc_env.data.batch import as_tuple
from amc_env.data.samples import Samples
from amc_env.errors import InputError

LOCK = ".lock"
TOLERANCE = 0.01


def is_unused(path: Path) -> bool:
    """A process that was killed before its first write leaves only these."""
    return not path.exists() or (
        path.is_dir() and all(file.name == LOCK or file.match(".*.partial") for file in path.iterdir())
    )


def check_unused(out: str | os.PathLike[str]) -> None:
    if not is_unused(Path(out)):
        raise InputError(
            f"{out} is in use and is never overwritten: give --out a new or empty folder, or go on with it by --resume"
        )


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system frees the lock however the process ends. A new folder that stays empty is removed."""
    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another process is writing {path}: wait for it, or stop it") from None
    try:
        for leftover in path.glob(".*.partial"):
            leftover.unlink()
        yield
    finally:
        if is_unused(path):
            (path / LOCK).unlink(missing_ok=True)
        lock.release()
        if is_new and not any(path.iterdir()):
            path.rmdir()


def has_changed(stored: Sequence[float], measure: Callable[[], Sequence[float]]) -> bool:
    """For what code computes, which no digest can tell on two devices. What differs each time has not changed."""
    now = measure()
    is_near = len(now) == len(stored) and math.dist(now, stored) <= TOLERANCE * math.hypot(*stored) + 1e-6
    return not is_near and now == measure()


def digest_tensors(tensors: Iterable[Tensor]) -> str:
    summary = hashlib.sha256()
    for tensor in tensors:
        summary.update(str(tuple(tensor.shape)).encode())
        summary.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return summary.hexdigest()[:24]


def digest_weights(model: nn.Module) -> str:
    return digest_tensors(t for t in model.state_dict().values() if torch.is_tensor(t) and t.is_floating_point())


def digest_samples(*parts: Samples) -> str:
    return digest_tensors(t for part in parts for t in (*as_tuple(part.x), part.y) if t is not None)
