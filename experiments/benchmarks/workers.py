"""The measured speed-up from Ray workers, and its projection to more workers by Amdahl's law."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from agents import search
from agents.loop.train import rollout
from agents.parallel.pool import WorkerPool
from experiments.benchmarks.problems import Case
from experiments.benchmarks.tables import mean_and_std
from experiments.cli.flags import Source
from experiments.cli.source import load

# Each benchmark's problem and episodes, and the numbers of workers that are measured.
CASES = {
    "workers": (Case("resnet", 0.5), 64, (None, 1, 2)),
    "workers-resnet56": (Case("resnet56", 0.5), 64, (None, 1, 2)),
    "workers-distilbert": (Case("distilbert-20", 0.15), 100, (1,)),
}
HEADER = ["network and workers", "seconds", "driver alone, %", "speed-up over one worker", "seeds"]
PROJECTED_HEADER = ["network and workers", "projected seconds", "driver alone, %", "projected speed-up", "seeds"]
PROJECTED = (8, 64)


@dataclass(frozen=True)
class Batch:
    """Tasks that were given to the workers together, and the `seconds` that the driver waited for them."""

    tasks: int
    seconds: float
    is_episode: bool


@dataclass(frozen=True)
class SearchTime:
    total: float
    batches: list[Batch]

    @property
    def driver_alone(self) -> float:
        return self.total - sum(batch.seconds for batch in self.batches)


# One seed's searches, by their number of workers.
Run = dict[int | None, SearchTime]


def measure(name: str, data: Path | None, seeds: int) -> list[Run]:
    case, episodes, counts = CASES[name]
    _time_search(Source("resnet"), None, episodes=2)  # warm-up: the first search in a process imports modules
    timed = partial(_time_search, case.source(data), budget=case.budget, episodes=episodes)
    return [{count: timed(count, seed=seed) for count in counts} for seed in range(seeds)]


def rows(name: str, runs: list[Run]) -> Iterator[list[str]]:
    for count in runs[0]:
        yield _row(f"{CASES[name][0].label}, {count or 'none'}", [run[count] for run in runs], runs)


def projected_rows(name: str, runs: list[Run]) -> Iterator[list[str]]:
    for count in PROJECTED:
        yield _row(f"{CASES[name][0].label}, {count}", [_project(run[1], count) for run in runs], runs)


def _row(label: str, times: list[SearchTime], runs: list[Run]) -> list[str]:
    seconds = [each.total for each in times]
    alone = [100 * each.driver_alone / each.total for each in times]
    speed_ups = [run[1].total / total for run, total in zip(runs, seconds, strict=True)]
    return [label, mean_and_std(seconds, 0), mean_and_std(alone, 0), mean_and_std(speed_ups, 2), str(len(runs))]


def _project(one_worker: SearchTime, count: int) -> SearchTime:
    """The time with `count` workers that each have a core: a batch takes ceil(tasks / count) times its mean task.

    All episodes count as one batch. The driver's own time stays the same.
    """
    episodes = [batch.seconds for batch in one_worker.batches if batch.is_episode]
    batches = [batch for batch in one_worker.batches if batch.tasks and not batch.is_episode]
    batches.append(Batch(len(episodes), sum(episodes), True))
    batches = [replace(each, seconds=each.seconds / each.tasks * math.ceil(each.tasks / count)) for each in batches]
    return SearchTime(one_worker.driver_alone + sum(batch.seconds for batch in batches), batches)


def _time_search(source: Source, workers: int | None, **keywords: Any) -> SearchTime:
    loaded, batches, waited = load(source), [], 0.0
    run, result = WorkerPool.map, WorkerPool._result

    def timed_result(pool: WorkerPool, reference: Any) -> Any:
        nonlocal waited
        begun, value = time.perf_counter(), result(pool, reference)
        waited += time.perf_counter() - begun
        return value

    def timed_map(pool: WorkerPool, tasks: Sequence[Any]) -> Iterator[Any]:
        before, results = waited, list(run(pool, tasks))
        batches.append(Batch(len(tasks), waited - before, bool(tasks) and tasks[0].func is rollout))
        return iter(results)

    start = time.perf_counter()
    with mock.patch.multiple(WorkerPool, map=timed_map, _result=timed_result):
        options: dict[str, Any] = {"workers": workers, "recovery": "refit", "quiet": True} | keywords
        search(loaded.model, loaded.train, validation=loaded.validation, **options)
    return SearchTime(time.perf_counter() - start, batches)
