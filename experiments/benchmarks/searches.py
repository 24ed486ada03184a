"""`amc search` end to end with default settings: each run is a separate process, and its `model.pt2` is evaluated."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from amc_env.errors import InputError
from experiments.benchmarks.reference_evaluator import reference_for
from experiments.benchmarks.tables import mean_and_std
from experiments.cli.source import Source

# Each benchmark's flags. The default budget is half the MACs.
FLAGS: dict[str, list[str]] = {
    **{name: [] for name in ("resnet", "mobilenet", "vgg", "resnet20", "resnet56", "densenet100")},
    "resnet56-30": ["--budget", "0.3"],
    "resnet56-refit": ["--recovery", "refit"],
}
HEADER = ["benchmark", "MACs, %", "before, %", "after, %", "seeds", "threads", "seconds", "test passes", "peak GB"]


def row(name: str, source: Source, seeds: int) -> list[str]:
    reference, runs = reference_for(source), []
    for seed in range(seeds):
        flags = ["--model", source.model, *FLAGS[name], "--seed", str(seed)]
        if source.weights:
            flags += ["--weights", str(source.weights), "--data", str(source.data)]
        if source.mean and source.std:
            flags += ["--mean", *map(str, source.mean), "--std", *map(str, source.std)]
        with tempfile.TemporaryDirectory() as out:
            seconds_and_memory = run_search([*flags, "--out", out])
            pruned = torch.export.load(Path(out, "model.pt2")).module()
        runs.append((reference.macs(pruned), reference.accuracy(pruned), *seconds_and_memory))
        print(f"{name}, seed {seed}: {runs[-1][1]:.2f}% in {runs[-1][2]:.0f} s", file=sys.stderr, flush=True)
    macs, accuracies, seconds, gigabytes = zip(*runs, strict=True)
    return [
        name,
        f"{statistics.mean(macs):.1f}",
        f"{reference.original_accuracy:.2f}",
        mean_and_std(accuracies, 2),
        str(seeds),
        str(torch.get_num_threads()),
        mean_and_std(seconds, 0),
        mean_and_std([one / reference.test_pass_seconds for one in seconds], 1),
        f"{max(gigabytes):.1f}",
    ]


def run_search(flags: list[str]) -> tuple[float, float]:
    """Run `amc search` with `flags`, and return its wall-clock seconds and its peak resident memory in GB."""
    start = time.perf_counter()
    # A child process inherits its parent's peak memory, so a small intermediate process starts and measures it.
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, sys.executable, "-m", "experiments.search", *flags, "--quiet"]
    process = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if process.returncode:
        raise InputError(f"the search with {' '.join(flags)} failed: see its error above")
    return time.perf_counter() - start, int(process.stdout) * (1 if sys.platform == "darwin" else 1024) / 1e9


PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""
