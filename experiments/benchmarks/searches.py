"""Whole searches at half the MACs, each in its own process, and judged on `model.pt2` by plain PyTorch."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from amc_env.errors import InputError
from experiments.source import Source, load
from models.datasets import NormalisedImages

BATCH = 125
PASS_IMAGES = 10_000


@dataclass(frozen=True)
class Figures:
    original: float
    accuracy: float
    macs: float
    seconds: float
    passes: float
    gigabytes: float


@dataclass(frozen=True)
class Target:
    text: str
    holds: Callable[[Figures], bool]


EMBEDDED = Target(
    "from 91 or more, at most 3 lost, 120 s",
    lambda run: run.original >= 91 and run.original - run.accuracy <= 3 and run.seconds <= 120,
)
CIFAR_CASES = {
    "resnet20": Target("86.5", lambda run: run.accuracy >= 86.5),
    "resnet56": Target(
        "91.3, 20 passes, 4 GB", lambda run: run.accuracy >= 91.3 and run.passes <= 20 and run.gigabytes < 4
    ),
}
CASES = {**dict.fromkeys(("resnet", "mobilenet", "vgg"), EMBEDDED), **CIFAR_CASES}
HEADER = [
    "network",
    "agent",
    "before, %",
    "after, %",
    "MACs, %",
    "seconds",
    "test passes",
    "peak GB",
    "target",
    "seeds that meet it",
]


def source_of(name: str, folder: Path | None) -> Source:
    if name not in CIFAR_CASES:
        return Source(name)
    files = [Path("checkpoints", f"{name}.th"), Path("cifar10", "train.npz"), Path("cifar10", "test.npz")]
    if folder is None or not all((folder / file).is_file() for file in files):
        raise InputError(f"{name} needs its data: give --data a folder with {', '.join(map(str, files))}")
    return Source(name, folder / files[0], str(folder / "cifar10"))


def rows(sources: Mapping[str, Source], agents: Sequence[str], seeds: int) -> Iterator[list[str]]:
    for name, source in sources.items():
        for agent in agents:
            runs = [measure(source, agent, seed) for seed in range(seeds)]
            met = sum(CASES[name].holds(run) and run.macs <= 50 for run in runs)
            yield [
                name,
                agent,
                f"{runs[0].original:.2f}",
                _spread([run.accuracy for run in runs], 2),
                _spread([run.macs for run in runs], 1),
                _spread([run.seconds for run in runs], 0),
                _spread([run.passes for run in runs], 1),
                f"{max(run.gigabytes for run in runs):.1f}",
                CASES[name].text,
                f"{met} of {seeds}",
            ]


def measure(source: Source, agent: str, seed: int) -> Figures:
    flags = ["--model", source.model, "--agent", agent, "--seed", str(seed), "--quiet"]
    if source.weights:
        flags += ["--weights", str(source.weights), "--data", str(source.data)]
    with tempfile.TemporaryDirectory() as out:
        seconds, gigabytes = run_search([*flags, "--out", out])
        pruned = torch.export.load(Path(out, "model.pt2")).module()
    loaded = load(source)
    assert isinstance(loaded.test, NormalisedImages)
    x, y = loaded.test[torch.arange(len(loaded.test))]
    macs = 100 * flops(pruned, x[:2]) / flops(loaded.model, x[:2])
    accuracy = _accuracy(pruned, x, y)
    start = time.perf_counter()
    original = _accuracy(loaded.model, x, y)
    test_pass = (time.perf_counter() - start) * PASS_IMAGES / len(y)
    return Figures(original, accuracy, macs, seconds, seconds / test_pass, gigabytes)


def run_search(flags: list[str]) -> tuple[float, float]:
    """The whole command's seconds and peak resident gigabytes."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "experiments.search", *flags], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise InputError(f"the search with {' '.join(flags)} failed: its own message is above")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


@torch.no_grad()
def _accuracy(model: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> float:
    return 100 * int((torch.cat([model(batch).argmax(1) for batch in x.split(BATCH)]) == y).sum()) / len(y)


def flops(model: Callable[[Tensor], Tensor], x: Tensor) -> int:
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def _spread(values: Sequence[float], digits: int) -> str:
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{deviation}"
