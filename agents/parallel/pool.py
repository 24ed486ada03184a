"""`WorkerPool`: runs a search's tasks in parallel, on Ray."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from agents.parallel.packing import pack
from agents.parallel.ray_session import connected
from agents.settings import SearchSettings
from amc_env.base.pool import SERIAL, Pool, Value
from amc_env.errors import InputError, first_line
from amc_env.evaluation import worker
from amc_env.problem.setup import Setup

# Ray runs a task again when its worker dies. A task that kills three workers would kill the next one too.
MAX_RETRIES = 2
# After waiting this long for a result, the pool checks that the cluster can run a task at all.
TIMEOUT_SECONDS = 300.0


class WorkerPool(Pool):
    """`count` workers with `threads` threads each. A shared object is sent as it is when a task first refers to it."""

    is_remote = True

    def __init__(self, ray: Any, count: int, threads: int, on_gpu: bool) -> None:
        # By default Ray restarts a GPU worker after each task. max_calls=0 keeps it alive, with its shared objects.
        task = ray.remote(num_cpus=1, num_gpus=1 / count if on_gpu else 0, max_retries=MAX_RETRIES, max_calls=0)
        self._ray, self._run, self._key, self._threads = ray, task(worker.run_task), uuid.uuid4().hex, threads
        self._shared: dict[int, Any] = {}
        self._fetch: dict[int, Callable[[], bytes]] = {}
        warm_up = task(worker.warm_up)
        self._warm_ups = [warm_up.remote() for _ in range(count)]

    def share(self, value: Value) -> Value:
        self._shared[id(value)] = value
        return value

    def map(self, tasks: Sequence[Callable[[], Value]]) -> Iterator[Value]:
        pending = [self._run.remote(self._key, self._pack(task), self._fetch, self._threads) for task in tasks]
        while pending:  # a result leaves Ray's object store once its reference is dropped
            yield self._result(pending.pop(0))

    def _pack(self, value: Any) -> bytes:
        def key_of(part: Any) -> int | None:
            if id(part) not in self._shared or part is value:
                return None
            if id(part) not in self._fetch:
                self._fetch[id(part)] = partial(self._ray.get, self._ray.put(self._pack(part)))
            return id(part)

        return pack(value, key_of)

    def _result(self, reference: Any) -> Any:
        ray = self._ray
        while ray.wait([reference], timeout=TIMEOUT_SECONDS)[1]:
            if not (ray.wait(self._warm_ups, timeout=0)[0] and ray.cluster_resources().get("CPU")):
                raise InputError("no Ray worker starts: check that the cluster has a free processor, then --resume")
        try:
            return ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            raise InputError(f"a worker fails ({first_line(error.cause)[:200]})") from error
        except ray.exceptions.RayError as error:
            raise InputError(
                "the workers keep dying: check that they have enough memory and this version of amc-prune, "
                "then --resume"
            ) from error


@contextmanager
def worker_pool(settings: SearchSettings, setup: Setup) -> Iterator[Pool]:
    """A pool for the duration of a search. Local workers divide this process's threads; a cluster's have one each."""
    if settings.workers is None:
        yield SERIAL
        return
    threads = 1 if settings.ray_address else max(torch.get_num_threads() // settings.workers, 1)
    with connected(settings.ray_address, settings.workers) as ray:
        needs_model = setup.user_metric or setup.splits.validation.needs_module
        # This refuses what cannot be pickled before the calibration.
        pack((settings.reward, setup.user_metric, setup.model if needs_model else None))
        yield WorkerPool(ray, settings.workers, threads, setup.device.type == "cuda")
