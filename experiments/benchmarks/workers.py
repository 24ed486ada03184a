"""The measured speed-up from Ray workers, and its projection to more workers by Amdahl's law."""

import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from agents import search
from agents.parallel.pool import WorkerPool
from experiments.benchmarks.tables import mean_and_std
from experiments.cli.flags import Source
from experiments.cli.source import load

CASES = ("workers", "workers-resnet56")
HEADER = ["network and workers", "seconds", "serial time, %", "speed-up", "seeds"]
PROJECTED_HEADER = ["network and workers", "projected seconds", "serial time, %", "projected speed-up", "seeds"]
EPISODES = 64
MEASURED = (None, 1, 2)
PROJECTED = (8, 64)


@dataclass(frozen=True)
class SearchTime:
    """The `total` seconds of a search, and the seconds that the driver `waits` for the workers in each round."""

    total: float
    waits: list[float]


# One seed's searches, by their number of workers.
Run = dict[int | None, SearchTime]


def measure(source: Source, seeds: int) -> list[Run]:
    _time_search(Source("resnet"), None, 0, episodes=2)  # warm-up: the first search in a process imports modules
    return [{count: _time_search(source, count, seed) for count in MEASURED} for seed in range(seeds)]


def rows(source: Source, runs: list[Run]) -> Iterator[list[str]]:
    for count in MEASURED:
        yield _row(f"{source.model}, {count or 'none'}", [run[count] for run in runs], runs)


def projected_rows(source: Source, runs: list[Run]) -> Iterator[list[str]]:
    for count in PROJECTED:
        yield _row(f"{source.model}, {count}", [_project(run[1], count) for run in runs], runs)


def _row(label: str, times: list[SearchTime], runs: list[Run]) -> list[str]:
    """Each seed's speed-up is relative to the same seed's search without workers."""
    seconds = [each.total for each in times]
    serial = [100 * (1 - sum(each.waits) / each.total) for each in times]
    speed_ups = [run[None].total / total for run, total in zip(runs, seconds, strict=True)]
    return [label, mean_and_std(seconds, 0), mean_and_std(serial, 0), mean_and_std(speed_ups, 2), str(len(runs))]


def _project(one_worker: SearchTime, count: int) -> SearchTime:
    """The time with `count` workers, if each has its own core: ceil(episodes / count) rounds of unchanged length.

    The driver's serial time stays the same. So does the first round, which also waits for the workers to start.
    """
    first, *later = one_worker.waits
    waits = [first] + [statistics.mean(later)] * (math.ceil(EPISODES / count) - 1)
    return SearchTime(one_worker.total - sum(one_worker.waits) + sum(waits), waits)


def _time_search(source: Source, workers: int | None, seed: int, episodes: int = EPISODES) -> SearchTime:
    loaded, waits, score = load(source), [], WorkerPool.map

    def timed_score(*arguments: Any) -> Any:
        begun = time.perf_counter()
        scores = score(*arguments)
        waits.append(time.perf_counter() - begun)
        return scores

    start = time.perf_counter()
    with mock.patch.object(WorkerPool, "map", timed_score):
        options: dict[str, Any] = {"episodes": episodes, "seed": seed, "workers": workers, "quiet": True}
        search(loaded.model, loaded.train, validation=loaded.validation, recovery="refit", **options)
    return SearchTime(time.perf_counter() - start, waits)
