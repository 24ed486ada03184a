"""What workers gain here, and from the driver's serial share what more of them would."""

import math
import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from agents import search
from agents.parallel.pool import WorkerPool
from experiments.benchmarks.tables import spread
from experiments.cli.flags import Source
from experiments.cli.source import load

CASES = ("workers", "workers-resnet56")
HEADER = ["network and workers", "seconds", "of them in the driver alone, %", "gain over no workers", "seeds"]
EPISODES = 64
PROJECTED = (8, 64)


def rows(source: Source, seeds: int) -> Iterator[list[str]]:
    """Each seed's gain is over its own search without workers."""
    _timed(Source("resnet"), None, 0, episodes=2)  # the first search in a process pays for imports
    runs = [_measured_and_projected(source, seed) for seed in range(seeds)]
    for name in runs[0]:
        seconds = [run[name][0] for run in runs]
        serial = [100 * (1 - run[name][1] / run[name][0]) for run in runs]
        gains = [run["none"][0] / run[name][0] for run in runs]
        yield [f"{source.model}, {name}", spread(seconds, 0), spread(serial, 0), spread(gains, 2), str(seeds)]


def _measured_and_projected(source: Source, seed: int) -> dict[str, tuple[float, float]]:
    """A projection gives each worker a core of its own, and leaves the driver as it is with one worker.

    The first round also waits for the workers to start, so it stays as long as it is.
    """
    measured = {str(count or "none"): _timed(source, count, seed) for count in (None, 1, 2)}
    times = {name: (whole, sum(waits)) for name, (whole, waits) in measured.items()}
    whole, (first, *later) = measured["1"]
    for count in PROJECTED:
        shorter = first + statistics.mean(later) * (math.ceil(EPISODES / count) - 1)
        times[f"{count}, projected"] = whole - first - sum(later) + shorter, shorter
    return times


def _timed(source: Source, workers: int | None, seed: int, episodes: int = EPISODES) -> tuple[float, list[float]]:
    """The seconds of a whole search, and of each round's wait for the workers."""
    loaded, waits, score = load(source), [], WorkerPool.map

    def timed_score(*arguments: Any) -> Any:
        begun = time.perf_counter()
        scores = score(*arguments)
        waits.append(time.perf_counter() - begun)
        return scores

    start = time.perf_counter()
    with mock.patch.object(WorkerPool, "map", timed_score):
        options: dict[str, Any] = {"episodes": episodes, "seed": seed, "workers": workers, "quiet": True}
        search(loaded.model, loaded.train, validation=loaded.validation, **options)
    return time.perf_counter() - start, waits
