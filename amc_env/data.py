"""From the user's data to the few thousand samples that a search holds in memory."""

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from amc_env.errors import InputError

Data = Sequence[Any] | Dataset[Any] | DataLoader[Any]
BATCH = 125
ACCEPTED = "give an (x, y) pair of tensors, or a Dataset or DataLoader of such pairs"


@dataclass(frozen=True)
class Samples:
    x: Tensor
    y: Tensor

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: slice | Tensor) -> "Samples":
        return Samples(self.x[index], self.y[index])


def balanced_order(labels: Tensor, generator: torch.Generator) -> Tensor:
    """A shuffle whose every prefix holds the classes as evenly as their sizes allow."""
    shuffled = torch.randperm(len(labels), generator=generator)
    classes, by_class = labels[shuffled].sort(stable=True)
    turn = torch.empty_like(shuffled)
    turn[by_class] = torch.arange(len(labels)) - torch.searchsorted(classes, classes)
    return shuffled[turn.argsort(stable=True)]


def draw(data: Data, count: int, seed: int) -> Samples:
    """At most `count` samples in a balanced order. Where `data` can be indexed, only those are read."""
    generator = torch.Generator().manual_seed(seed)
    if _is_pair(data):
        samples = _as_samples(data)
        return samples[balanced_order(samples.y, generator)[:count]]
    # A loader's shuffling and a data set's random transforms use the global generator.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if _is_indexed(data):
            samples = _read_indexed(data, count, generator)
        elif isinstance(data, DataLoader) and _visits_whole_dataset(data):
            samples = _read_indexed(data.dataset, count, generator, data.collate_fn)
        else:
            samples = _read_stream(data, count)
    return samples[balanced_order(samples.y, generator)[:count]]


def draw_split(
    data: Data, validation: Data | None, calibration_count: int, validation_count: int, seed: int
) -> tuple[Samples, Samples]:
    """Calibration and validation samples. Without `validation`, both come from `data`, and are disjoint."""
    if validation is not None:
        return draw(data, calibration_count, seed), draw(validation, validation_count, seed)
    wanted = calibration_count + validation_count
    samples = draw(data, wanted, seed)
    if len(samples) < 2:
        raise InputError("the data has one sample: give at least a few hundred, to calibrate and validate on")
    held_out = min(max(len(samples) * validation_count // wanted, 1), len(samples) - 1)
    # Validation comes first, where the order is balanced even when one class runs out.
    return samples[held_out:], samples[:held_out]


def batches(data: Data) -> Iterator[Samples]:
    """Every sample, a batch at a time."""
    if _is_pair(data):
        samples = _as_samples(data)
        yield from (samples[start : start + BATCH] for start in range(0, len(samples), BATCH))
    elif isinstance(data, DataLoader | Dataset) or _is_indexed(data):
        loader = data if isinstance(data, DataLoader) else DataLoader(data, BATCH)  # type: ignore[arg-type]
        yield from map(_as_samples, loader)
    else:
        raise InputError(f"the data is a {type(data).__name__}: {ACCEPTED}")


@torch.no_grad()
def measure_accuracy(model: nn.Module, data: Data) -> float:
    correct = total = 0
    with torch.random.fork_rng(devices=[]):
        for batch in batches(data):
            correct += int((model(batch.x.clone()).argmax(1) == batch.y).sum())
            total += len(batch)
    return correct / total


def _is_pair(data: Any) -> bool:
    return isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[0], Tensor | np.ndarray)


def _is_indexed(data: Any) -> bool:
    if isinstance(data, IterableDataset | Tensor | np.ndarray | str | dict):
        return False
    return isinstance(data, Sized) and hasattr(data, "__getitem__")


def _visits_whole_dataset(loader: DataLoader[Any]) -> bool:
    """Then its data set can be drawn from directly, which matters when it is sorted by class."""
    plain = type(loader.sampler) in (torch.utils.data.SequentialSampler, torch.utils.data.RandomSampler)
    return plain and loader.batch_size is not None and _is_indexed(loader.dataset)


def _read_indexed(dataset: Any, count: int, generator: torch.Generator, collate: Any = default_collate) -> Samples:
    if len(dataset) == 0:
        raise InputError(f"the data is empty: {ACCEPTED}")
    labels = _known_labels(dataset)
    order = torch.randperm(len(dataset), generator=generator) if labels is None else balanced_order(labels, generator)
    items = [dataset[index] for index in order[:count].tolist()]
    try:
        batch = collate(items)
    except (TypeError, RuntimeError) as error:
        raise InputError("the samples cannot be stacked: make each a tensor of one size, with a label") from error
    return _as_samples(batch)


def _known_labels(dataset: Any) -> Tensor | None:
    """The labels, where the data set offers them without reading its images."""
    labels = dataset.tensors[-1] if isinstance(dataset, TensorDataset) else getattr(dataset, "targets", None)
    try:
        labels = torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError):
        return None
    return labels.cpu().long() if labels.shape == (len(dataset),) else None


def _read_stream(data: Data, count: int) -> Samples:
    read: list[Samples] = []
    for batch in batches(data):
        read.append(batch)
        count -= len(batch)
        if count <= 0:
            break
    if not read:
        raise InputError(f"the data is empty: {ACCEPTED}")
    return Samples(torch.cat([batch.x for batch in read]), torch.cat([batch.y for batch in read]))


def _as_samples(pair: Any) -> Samples:
    if not _is_pair(pair) or not isinstance(pair[1], Tensor | np.ndarray | list):
        raise InputError(f"the data does not yield inputs with labels: {ACCEPTED}")
    x, y = (torch.as_tensor(part).detach().cpu() for part in pair)
    if x.ndim == 0 or len(x) == 0:
        raise InputError(f"the data is empty: {ACCEPTED}")
    if y.shape != (len(x),) or (y != y.long()).any():
        raise InputError(
            f"the data has {len(x)} inputs and {y.dtype} labels of shape {tuple(y.shape)}: "
            "give one class index for each input"
        )
    return Samples(x.float() if x.is_floating_point() else x, y.long())
