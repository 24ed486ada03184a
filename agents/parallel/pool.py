"""Episodes scored in parallel on Ray."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from agents.parallel.ray_session import connected, pack
from agents.settings import SearchSettings
from amc_env.errors import InputError, first_line
from amc_env.evaluation.evaluator import RemoteScorer
from amc_env.evaluation.metrics import Score
from amc_env.problem.problem import Problem

# A plan that kills this many workers will kill the next.
MAX_DEATHS = 3
WAIT_SECONDS = 1.0
# The search gives up when no worker has come up in this many waits.
MAX_IDLE_WAITS = 300


class WorkerPool:
    """Each works on one thread and keeps no state but a cache, so a score does not depend on who gives it."""

    def __init__(self, ray: Any, count: int, on_gpu: bool) -> None:
        self._ray, self.count = ray, count
        self._kind = ray.remote(num_cpus=1, num_gpus=1 / count if on_gpu else 0)(RemoteScorer)
        # They import PyTorch while the driver prepares.
        self._all = [self._kind.remote() for _ in range(count)]
        self._scorer: Any = None
        self._idle: list[Any] = []
        # By the reference to its answer, a worker and the number of its plan, or None while it loads the scorer.
        self._busy: dict[Any, tuple[Any, int | None]] = {}

    def score(self, problem: Problem, plans: Sequence[Sequence[int]]) -> list[Score]:
        ray, waiting = self._ray, list(range(len(plans)))
        if plans and self._scorer is None:
            scorer = problem.scorer
            self._scorer = ray.put(pack(replace(scorer, exam=scorer.exam.copy())))
            for worker in self._all:
                self._load(worker)
        scores: dict[int, Score] = {}
        deaths, idle_waits = Counter[int | None](), 0
        while len(scores) < len(plans):
            while waiting and self._idle:
                worker, first = self._idle.pop(), waiting.pop(0)
                self._busy[worker.score.remote(problem.pruner.plan(plans[first]))] = worker, first
            done = ray.wait(list(self._busy), timeout=WAIT_SECONDS)[0]
            idle_waits = 0 if any(number is not None for _, number in self._busy.values()) else idle_waits + 1
            if idle_waits > MAX_IDLE_WAITS:
                raise InputError("no Ray worker starts: check that the cluster has a free processor, then --resume")
            for answer in done:
                worker, number = self._busy.pop(answer)
                try:
                    score = ray.get(answer)
                except ray.exceptions.RayTaskError as error:
                    raise InputError(f"a worker fails ({first_line(error.cause)[:200]})") from error
                except ray.exceptions.RayError as error:
                    deaths[number] += 1
                    if deaths[number] >= MAX_DEATHS * (self.count if number is None else 1):
                        raise InputError(
                            "the workers keep dying: check that they have the memory and this version of amc-prune, "
                            "then --resume"
                        ) from error
                    waiting += [] if number is None else [number]
                    self._replace(worker)
                    continue
                self._idle.append(worker)
                scores |= {} if number is None else {number: score}
        return [scores[number] for number in range(len(plans))]

    def close(self) -> None:
        for worker in self._all:
            self._ray.kill(worker)

    def _load(self, worker: Any) -> None:
        self._busy[worker.load.remote(self._scorer)] = worker, None

    def _replace(self, dead: Any) -> None:
        """The busy ones go on. The idle ones may have died with it, and must answer before they get a plan."""
        self._ray.kill(dead)
        self._all = [worker for worker in self._all if worker is not dead] + [self._kind.remote()]
        for worker in (*self._idle, self._all[-1]):
            self._load(worker)
        self._idle = []


@contextmanager
def hired(settings: SearchSettings, problem: Problem) -> Iterator[WorkerPool | None]:
    if settings.workers is None:
        yield None
        return
    with connected(settings.ray_address, settings.workers) as ray:
        if problem.evaluate:
            pack((problem.evaluate, problem.model))  # what cannot be sent is refused now
        workers = WorkerPool(ray, settings.workers, problem.device.type == "cuda")
        try:
            yield workers
        finally:
            workers.close()
