"""What workers gain here, and from the driver's serial share what more of them would."""

import math
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from agents import search
from agents.workers import Workers
from experiments.flags import Source
from experiments.source import load

HEADER = ["workers", "seconds", "of them in the driver alone, %", "gain over no workers"]
EPISODES = 64
PROJECTED = (8, 64)


def rows() -> Iterator[list[str]]:
    """The embedded ResNet. A projection gives each worker a core of its own, and leaves the driver as it is."""
    alone = _timed(None)[0]
    yield ["none", f"{alone:.0f}", "100", "1.00"]
    measured = {count: _timed(count) for count in (1, 2)}
    for count, (whole, scoring) in measured.items():
        yield [str(count), f"{whole:.0f}", f"{100 * (1 - scoring / whole):.0f}", f"{alone / whole:.2f}"]
    whole, scoring = measured[1]
    for count in PROJECTED:
        seconds = whole - scoring + scoring * math.ceil(EPISODES / count) / EPISODES
        yield [
            f"{count}, projected",
            f"{seconds:.0f}",
            f"{100 * (whole - scoring) / seconds:.0f}",
            f"{alone / seconds:.2f}",
        ]


def _timed(workers: int | None) -> tuple[float, float]:
    """The seconds of a whole search, and of its waiting for the workers."""
    loaded, waits, score = load(Source("resnet")), [], Workers.score

    def timed_score(*arguments: Any) -> Any:
        begun = time.perf_counter()
        scores = score(*arguments)
        waits.append(time.perf_counter() - begun)
        return scores

    start = time.perf_counter()
    with mock.patch.object(Workers, "score", timed_score):
        search(loaded.model, loaded.train, validation=loaded.validation, episodes=EPISODES, workers=workers, quiet=True)
    return time.perf_counter() - start, sum(waits)
