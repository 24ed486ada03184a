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
from experiments.benchmarks.reference_evaluator import accuracy, reference_for
from experiments.benchmarks.tables import mean_and_std
from experiments.cli.flags import Source
from experiments.cli.source import load
from models.data.datasets import NormalisedImages

EPOCHS = 10
# To save time, the benchmarks of the accuracy floor and of sparse weights only refit the prior.
PRIOR_ONLY: dict[str, Any] = {"agent": "sensitivity", "recovery": "refit", "quiet": True}
IS_GRADUAL = {"finetune-resnet56": False, "finetune-resnet20": False, "gradual": True}
FINETUNE_HEADER = ["network", "MACs, %", f"accuracy after {EPOCHS} epochs, %", "minutes", "threads", "seeds"]
MAX_DROP = 1.0
MAX_DROP_HEADER = ["seed", "MACs, %", "drop when checked", "allowance", "drop on the other half", "within the limit"]
# The granularity, and the share of the parameters that may stay non-zero.
SPARSE = {"sparse-1x1": ("1x1", 0.2), "sparse-4x4": ("4x4", 0.5)}
SPARSE_HEADER = ["granularity", "non-zero, %", "accuracy, %", "file, % of dense", "speed-up, batch 1", "seeds"]


@cache
def _pruned_to_half(source: Source, seed: int) -> nn.Module:
    loaded = load(source)
    return search(loaded.model, loaded.train, 0.5, agent="sensitivity", seed=seed, quiet=True).model


def finetune_row(name: str, source: Source, seeds: int) -> list[str]:
    gradual, reference, loaded, runs = IS_GRADUAL[name], reference_for(source), load(source, 2**31), []
    for seed in range(seeds):
        pruned, start = _pruned_to_half(source, seed), time.perf_counter()
        tuned = finetune(pruned, loaded.train, loaded.model, EPOCHS, gradual=gradual, seed=seed)
        minutes = (time.perf_counter() - start) / 60
        runs.append((reference.macs(tuned), reference.accuracy(tuned), minutes))
    metrics = (mean_and_std(column, digits) for column, digits in zip(zip(*runs, strict=True), (1, 2, 0), strict=True))
    label = f"{source.model}, {'gradual' if gradual else 'one-shot'}"
    return [label, *metrics, str(torch.get_num_threads()), str(seeds)]


def max_drop_rows(source: Source, seeds: int) -> Iterator[list[str]]:
    """Each seed splits the test set at random: the search validates on one half, and the other measures the drop."""
    reference, loaded = reference_for(source), load(source)
    assert isinstance(loaded.test, NormalisedImages)
    for seed in range(seeds):
        order = torch.randperm(len(loaded.test), generator=torch.Generator().manual_seed(seed))
        validation, held_out = (loaded.test[half] for half in order.chunk(2))
        result = search(loaded.model, loaded.train, validation=validation, max_drop=MAX_DROP, seed=seed, **PRIOR_ONLY)
        drop, floor = accuracy(loaded.model, *held_out) - accuracy(result.model, *held_out), result.floor or {}
        checked = (f"{value:.2f}" for value in (floor["drop"], floor["allowance"], drop))
        is_within_limit = round(drop, 6) <= MAX_DROP
        yield [str(seed), f"{reference.macs(result.model):.1f}", *checked, "yes" if is_within_limit else "no"]


def sparse_row(name: str, source: Source, seeds: int) -> list[str]:
    (granularity, share), reference, loaded = SPARSE[name], reference_for(source), load(source)
    parameters, runs = sum(parameter.numel() for parameter in loaded.model.parameters()), list[Any]()
    dense_bytes = sum(tensor.nbytes for tensor in loaded.model.state_dict().values())
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as out:
            result = search(
                loaded.model, loaded.train, share, granularity=granularity, seed=seed, out=out, **PRIOR_ONLY
            )
            size = Path(out, FILE_NAME).stat().st_size
        nonzero = sum(int(parameter.count_nonzero()) for parameter in result.model.parameters())
        test_accuracy = reference.accuracy(result.model)
        runs.append((100 * nonzero / parameters, test_accuracy, 100 * size / dense_bytes, _speed_up(result)))
    nonzeros, accuracies, sizes, speed_ups = zip(*runs, strict=True)
    means = (f"{statistics.mean(column):.1f}" for column in (nonzeros, sizes))
    return [granularity, next(means), mean_and_std(accuracies, 2), next(means), mean_and_std(speed_ups, 2), str(seeds)]


def _speed_up(result: Result) -> float:
    return float(result.before["latencies"][0]["ms"] / result.after["latencies"][0]["ms"])
