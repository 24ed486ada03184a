"""Output folders: refusing one that is in use, and locking one while it is written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from amc_env.errors import InputError

LOCK = ".lock"


def is_unused(path: Path) -> bool:
    """Whether `path` is absent, or holds only what a killed process leaves: the lock and partial files."""
    return not path.exists() or (
        path.is_dir() and all(file.name == LOCK or file.match(".*.partial") for file in path.iterdir())
    )


def check_unused(out: str | os.PathLike[str]) -> None:
    if not is_unused(Path(out)):
        raise InputError(
            f"{out} is in use and is never overwritten: give --out a new or empty folder, or continue it with --resume"
        )


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Create and lock the folder `path`. The operating system releases the lock even if the process is killed.

    If the folder is new and nothing is written to it, it is removed afterwards.
    """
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
        lock.release()
        if is_unused(path):
            with suppress(OSError):  # on Windows, another process may have it open by now
                (path / LOCK).unlink()
        if is_new and not any(path.iterdir()):
            path.rmdir()
