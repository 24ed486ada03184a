"""Measuring one model at a time, each in a new process: the largest need many GB, and freed memory seldom returns."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

Measured = TypeVar("Measured")


def in_new_processes(measure: Callable[[str], Measured], names: Iterable[str], preload: str) -> Iterator[Measured]:
    """`preload` names the module that is imported once for all the processes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([preload])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        yield from pool.map(measure, names)
