"""`WorkerPool`: scores plans in parallel, as Ray tasks."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from agents.parallel.ray_session import connected, pack
from agents.settings import SearchSettings
from amc_env.errors import InputError, first_line
from amc_env.evaluation import worker
from amc_env.evaluation.evaluator import ProxyScorer
from amc_env.evaluation.metrics import Score
from amc_env.problem.setup import Setup
from amc_env.surgery.plan import Plan

# Ray runs a task again when its worker dies. A plan that kills three workers would kill the next one too.
MAX_RETRIES = 2
# After waiting this long for a result, the pool checks that the cluster can run a task at all.
TIMEOUT_SECONDS = 300.0


class WorkerPool:
    """Implements `Pool`. The first scorer that it is given is sent once, and serves all later calls."""

    def __init__(self, ray: Any, count: int, on_gpu: bool) -> None:
        # By default Ray restarts a GPU worker after each task. max_calls=0 keeps it alive, with its unpickled scorer.
        task = ray.remote(num_cpus=1, num_gpus=1 / count if on_gpu else 0, max_retries=MAX_RETRIES, max_calls=0)
        self._ray, self._score = ray, task(worker.score_plan)
        self._key, self._packed = uuid.uuid4().hex, None
        # These make the workers import PyTorch while the driver is still calibrating.
        warm_up = task(worker.warm_up)
        self._warm_ups = [warm_up.remote() for _ in range(count)]

    def map(self, scorer: ProxyScorer, plans: Sequence[Plan]) -> list[Score]:
        ray = self._ray
        if self._packed is None:
            self._packed = ray.put(pack(scorer.compact()))
        results = [self._score.remote(self._key, partial(ray.get, self._packed), plan) for plan in plans]
        while ray.wait(results, num_returns=len(results), timeout=TIMEOUT_SECONDS)[1]:
            if not (ray.wait(self._warm_ups, timeout=0)[0] and ray.cluster_resources().get("CPU")):
                raise InputError("no Ray worker starts: check that the cluster has a free processor, then --resume")
        try:
            return list(ray.get(results))
        except ray.exceptions.RayTaskError as error:
            raise InputError(f"a worker fails ({first_line(error.cause)[:200]})") from error
        except ray.exceptions.RayError as error:
            raise InputError(
                "the workers keep dying: check that they have enough memory and this version of amc-prune, "
                "then --resume"
            ) from error


@contextmanager
def worker_pool(settings: SearchSettings, setup: Setup) -> Iterator[WorkerPool | None]:
    """A pool for the duration of a search, or None without `--workers`."""
    if settings.workers is None:
        yield None
        return
    with connected(settings.ray_address, settings.workers) as ray:
        if setup.user_metric or setup.splits.validation.needs_module:
            pack((setup.user_metric, setup.model))  # so that what cannot be pickled is refused before the calibration
        yield WorkerPool(ray, settings.workers, setup.device.type == "cuda")
