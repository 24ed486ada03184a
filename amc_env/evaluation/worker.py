"""The code that runs in a Ray worker process.

It is in `amc_env` because a worker's current folder may hold a package of the user's that is also named `agents`.
"""

import io
import pickle
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch


def warm_up() -> None:
    """Imports what the tasks will need."""
    import amc_env.evaluation.evaluator  # noqa: F401


def run_task(pool: str, task: bytes, fetch: Mapping[int, Callable[[], bytes]], threads: int) -> Any:
    """Unpickle `task` and call it. `fetch` gives each shared object's bytes, and a process asks for them only once."""
    torch.set_num_threads(threads)
    shared = _shared_objects(pool)

    class Unpickler(pickle.Unpickler):  # the bytes come from this search's driver, and never from a file
        def persistent_load(self, key: int) -> Any:
            if key not in shared:
                shared[key] = Unpickler(io.BytesIO(fetch[key]())).load()
            return shared[key]

    return Unpickler(io.BytesIO(task)).load()()


@lru_cache(maxsize=1)
def _shared_objects(pool: str) -> dict[int, Any]:
    """The objects that were fetched for `pool`. Those of an earlier search are freed."""
    return {}
