"""Whole commands with default settings, each in its own process, and judged on `model.pt2`."""

import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from amc_env.errors import InputError
from experiments.benchmarks.reference_evaluator import referee_of
from experiments.benchmarks.tables import spread
from experiments.cli.source import Source


@dataclass(frozen=True)
class Case:
    model: str
    budget: float
    target: str


CASES = {
    **{name: Case(name, 0.5, "3 points lost, 120 s") for name in ("resnet", "mobilenet", "vgg")},
    "resnet20": Case("resnet20", 0.5, "88.0"),
    "resnet56": Case("resnet56", 0.5, "92.2, 10 passes, 4 GB"),
    "resnet56-30": Case("resnet56", 0.3, "88.5, 10 passes"),
}
HEADER = [
    "benchmark",
    "MACs, %",
    "before, %",
    "after, %",
    "seeds",
    "threads",
    "seconds",
    "test passes",
    "peak GB",
    "target",
]


def row(name: str, source: Source, seeds: int) -> list[str]:
    referee, runs = referee_of(source), []
    for seed in range(seeds):
        flags = ["--model", source.model, "--budget", str(CASES[name].budget), "--seed", str(seed)]
        if source.weights:
            flags += ["--weights", str(source.weights), "--data", str(source.data)]
        with tempfile.TemporaryDirectory() as out:
            used = run_search([*flags, "--out", out])
            pruned = torch.export.load(Path(out, "model.pt2")).module()
        runs.append((referee.macs(pruned), referee.accuracy(pruned), *used))
    macs, accuracies, seconds, gigabytes = zip(*runs, strict=True)
    return [
        name,
        f"{statistics.mean(macs):.1f}",
        f"{referee.original:.2f}",
        spread(accuracies, 2),
        str(seeds),
        str(torch.get_num_threads()),
        spread(seconds, 0),
        spread([one / referee.test_pass for one in seconds], 1),
        f"{max(gigabytes):.1f}",
        CASES[name].target,
    ]


def run_search(flags: list[str]) -> tuple[float, float]:
    """The whole command's seconds and peak resident gigabytes."""
    start = time.perf_counter()
    # A child's peak starts from its parent's, so a small process in between starts it and reports.
    command = [sys.executable, "-c", WATCHER, sys.executable, "-m", "experiments.search", *flags, "--quiet"]
    watched = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if watched.returncode:
        raise InputError(f"the search with {' '.join(flags)} failed: its own message is above")
    return time.perf_counter() - start, int(watched.stdout) * (1 if sys.platform == "darwin" else 1024) / 1e9


WATCHER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""
