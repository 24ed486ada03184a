"""Fine-tuning, the accuracy floor and sparse weights, on the CIFAR networks."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from agents import Result, search
from amc_env import finetune
from amc_env.deploy.weights import FILE_NAME
from experiments.benchmarks.reference_evaluator import accuracy, referee_of
from experiments.benchmarks.tables import spread
from experiments.cli.flags import Source
from experiments.cli.source import load
from models.data.datasets import NormalisedImages

EPOCHS = 10
# The widths are the prior's: the agents add little to it, and would double the time.
START: dict[str, Any] = {"agent": "sensitivity", "quiet": True}
# Whether it is gradual, and the target.
TUNED = {"finetune-resnet56": (False, "92.8"), "finetune-resnet20": (False, "90.5"), "gradual": (True, "")}
TUNED_HEADER = [
    "network",
    "MACs, %",
    "refitted, %",
    f"after {EPOCHS} epochs, %",
    "minutes",
    "threads",
    "seeds",
    "target",
]
DROP = 1.0
FLOOR_HEADER = ["seed", "MACs, % (target: 68)", "drop when checked", "allowance", "drop on the other half", "holds"]
# The granularity, the share of the parameters, and the target.
SPARSE = {"sparse-1x1": ("1x1", 0.2, "92.0"), "sparse-4x4": ("4x4", 0.5, "91.5")}
SPARSE_HEADER = ["granularity", "non-zero, %", "accuracy, %", "file, % of dense", "speed, batch 1", "seeds", "target"]


@cache
def _half(source: Source, seed: int) -> nn.Module:
    loaded = load(source)
    return search(loaded.model, loaded.train, 0.5, seed=seed, **START).model


def tuned_row(name: str, source: Source, seeds: int) -> list[str]:
    (gradual, target), referee, loaded, runs = TUNED[name], referee_of(source), load(source, 2**31), []
    for seed in range(seeds):
        pruned, start = _half(source, seed), time.perf_counter()
        tuned = finetune(pruned, loaded.train, loaded.model, EPOCHS, gradual=gradual, seed=seed)
        minutes = (time.perf_counter() - start) / 60
        runs.append((referee.macs(tuned), referee.accuracy(pruned), referee.accuracy(tuned), minutes))
    figures = (spread(column, digits) for column, digits in zip(zip(*runs, strict=True), (1, 2, 2, 0), strict=True))
    label = f"{source.model}, {'gradual' if gradual else 'one cut'}"
    return [label, *figures, str(torch.get_num_threads()), str(seeds), target]


def floor_rows(source: Source, seeds: int) -> Iterator[list[str]]:
    """Half of the test set is the user's validation split, drawn anew for each seed. The other half judges."""
    referee, loaded = referee_of(source), load(source)
    assert isinstance(loaded.test, NormalisedImages)
    for seed in range(seeds):
        order = torch.randperm(len(loaded.test), generator=torch.Generator().manual_seed(seed))
        given, judging = (loaded.test[half] for half in order.chunk(2))
        result = search(loaded.model, loaded.train, validation=given, max_drop=DROP, seed=seed, **START)
        drop, floor = accuracy(loaded.model, *judging) - accuracy(result.model, *judging), result.floor or {}
        checked = (f"{value:.2f}" for value in (floor["drop"], floor["allowance"], drop))
        yield [str(seed), f"{referee.macs(result.model):.1f}", *checked, "yes" if round(drop, 6) <= DROP else "no"]


def sparse_row(name: str, source: Source, seeds: int) -> list[str]:
    (granularity, share, target), referee, loaded = SPARSE[name], referee_of(source), load(source)
    whole, runs = sum(parameter.numel() for parameter in loaded.model.parameters()), list[Any]()
    dense_bytes = sum(tensor.nbytes for tensor in loaded.model.state_dict().values())
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as out:
            result = search(loaded.model, loaded.train, share, granularity=granularity, seed=seed, out=out, **START)
            size = Path(out, FILE_NAME).stat().st_size
        nonzero = sum(int(parameter.count_nonzero()) for parameter in result.model.parameters())
        runs.append((100 * nonzero / whole, referee.accuracy(result.model), 100 * size / dense_bytes, _speed(result)))
    nonzeros, accuracies, sizes, speeds = zip(*runs, strict=True)
    means = (f"{statistics.mean(column):.1f}" for column in (nonzeros, sizes))
    return [granularity, next(means), spread(accuracies, 2), next(means), spread(speeds, 2), str(seeds), target]


def _speed(result: Result) -> float:
    return float(result.before["latencies"][0]["ms"] / result.after["latencies"][0]["ms"])
