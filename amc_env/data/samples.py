"""From the user's data to the few thousand samples that a search holds in memory."""

from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from amc_env.data.batch import Inputs, as_tuple, at_least_two, count, sample_shapes, split, take
from amc_env.errors import InputError, first_line
from amc_env.graph.export import output_tensors

Data = Tensor | Sequence[Any] | Dataset[Any] | DataLoader[Any]
BATCH = 125
# Larger samples come in smaller batches: a network's activations are many times its input.
BATCH_BYTES = 8 * 2**20
# A draw from a data set ends at this size. One that would then have too few samples to work with is refused.
MAX_DRAWN_BYTES = 3 * 2**30
MIN_DRAWN = 64
READ_BATCH = 16
ACCEPTED = "give tensors as x, (x, y) or ((x1, x2), y), or a Dataset or DataLoader of those"


@dataclass(frozen=True)
class Samples:
    """`y` is None unless the labels are one class index a sample."""

    x: Inputs
    y: Tensor | None

    def __len__(self) -> int:
        return count(self.x)

    def __getitem__(self, index: slice | Tensor) -> "Samples":
        return Samples(take(self.x, index), None if self.y is None else self.y[index])


def class_order(labels: Tensor, generator: torch.Generator, balanced: bool) -> Tensor:
    """A shuffle whose every prefix holds the classes as evenly as their sizes allow, or else in their own shares."""
    shuffled = torch.randperm(len(labels), generator=generator)
    classes, by_class = labels[shuffled].sort(stable=True)
    starts, ends = (torch.searchsorted(classes, classes, side=side) for side in ("left", "right"))
    turn = torch.empty(len(labels), dtype=torch.float64)
    turn[by_class] = ((torch.arange(len(labels)) - starts).double() + 0.5) / (1 if balanced else ends - starts)
    return shuffled[turn.argsort(stable=True)]


def draw(data: Data, most: int, seed: int, balanced: bool = True) -> Samples:
    """At most `most` samples, in `class_order`. Where `data` can be indexed, only those are read."""
    generator = torch.Generator().manual_seed(seed)

    def order(labels: Tensor | None, size: int) -> Tensor:
        return class_order(torch.zeros(size) if labels is None else labels, generator, balanced)[:most]

    if is_batch(data):
        samples = as_samples(data)
        return samples[order(samples.y, len(samples))]
    # A loader's shuffling and a data set's random transforms use the global generator.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if found := indexed(data):
            dataset, collate = found
            labels = known_labels(dataset)
            samples = read_samples(dataset, order(labels, len(dataset)), collate)
        else:
            labels, samples = None, _gather(batches(data), most)
    return samples if labels is not None else samples[order(samples.y, len(samples))]


def indexed(data: Data) -> tuple[Any, Any] | None:
    """The data set and its collate function, where samples can be read by their index."""
    if isinstance(data, DataLoader) and _visits_whole_dataset(data):
        return data.dataset, data.collate_fn
    return (data, default_collate) if _is_indexed(data) else None


def read_samples(dataset: Any, indices: Tensor, collate: Any) -> Samples:
    return _gather(_read(dataset, indices, collate), len(indices))


def draw_split(
    data: Data, validation: Data | None, calibration_count: int, validation_count: int, seed: int, balanced: bool = True
) -> tuple[Samples, Samples]:
    """Calibration and validation samples. Without `validation`, both come from `data`, and are disjoint."""
    if validation is not None:
        return draw(data, calibration_count, seed), draw(validation, validation_count, seed, balanced)
    wanted = calibration_count + validation_count
    samples = draw(data, wanted, seed, balanced)
    if len(samples) < 2:
        raise InputError("the data has one sample: give at least a few hundred, to calibrate and validate on")
    held_out = min(max(len(samples) * validation_count // wanted, 1), len(samples) - 1)
    # Validation comes first, where the order is balanced even when one class runs out.
    return samples[held_out:], samples[:held_out]


def check_shapes(samples: Samples, others: Samples, name: str) -> None:
    found, expected = sample_shapes(samples.x), sample_shapes(others.x)
    if found != expected:
        raise InputError(f"the {name} inputs have the shape {found} and the others {expected}: give all at one size")


def batches(data: Data) -> Iterator[Samples]:
    """Every sample, a batch at a time."""
    if is_batch(data):
        samples = as_samples(data)
        yield from (samples[start : start + BATCH] for start in range(0, len(samples), BATCH))
    elif isinstance(data, DataLoader | Dataset) or _is_indexed(data):
        loader = data if isinstance(data, DataLoader) else DataLoader(data, BATCH)  # type: ignore[arg-type]
        yield from map(as_samples, loader)
    else:
        raise InputError(f"the data is a {type(data).__name__}: {ACCEPTED}")


@torch.no_grad()
def measure_accuracy(model: Callable[..., Any], data: Data) -> float:
    correct = total = 0
    with torch.random.fork_rng(devices=[]):
        for batch in batches(data):
            size = max(BATCH_BYTES // sum(part[0].nbytes for part in as_tuple(batch.x)), 1)
            scores = [output_tensors(model(*at_least_two(some)))[0][: len(some[0])] for some in split(batch.x, size)]
            correct += int(torch.cat(scores).argmax(1).cpu().eq(cast(Tensor, batch.y)).sum())
            total += len(batch)
    return correct / total


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def is_batch(data: Any) -> bool:
    if not isinstance(data, tuple | list) or len(data) not in (1, 2):
        return _is_array(data)
    several = isinstance(data[0], tuple | list) and len(data[0]) > 0 and all(map(_is_array, data[0]))
    return _is_array(data[0]) or several


def _is_indexed(data: Any) -> bool:
    if isinstance(data, IterableDataset | Tensor | np.ndarray | str | dict):
        return False
    return isinstance(data, Sized) and hasattr(data, "__getitem__")


def _visits_whole_dataset(loader: DataLoader[Any]) -> bool:
    """Then its data set can be drawn from directly, which matters when it is sorted by class."""
    plain = type(loader.sampler) in (torch.utils.data.SequentialSampler, torch.utils.data.RandomSampler)
    return plain and loader.batch_size is not None and _is_indexed(loader.dataset)


def _read(dataset: Any, indices: Tensor, collate: Any) -> Iterator[Samples]:
    # The first comes alone, since it may be huge.
    for some in filter(len, [indices[:1], *indices[1:].split(READ_BATCH)]):
        items = [dataset[index] for index in some.tolist()]
        try:
            batch = collate(items)
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"the samples cannot be stacked ({first_line(error)[:80]}): make each a tensor of one size"
            ) from error
        yield as_samples(batch)


def _gather(stream: Iterator[Samples], most: int) -> Samples:
    """The first `most` samples, copied straight to their place so that they are never held twice."""
    parts: list[Tensor] = []
    labels, filled = [], 0
    for whole in stream:
        if not parts:
            most = _affordable(whole, most)
            parts = [part.new_empty(most, *part.shape[1:]) for part in as_tuple(whole.x)]
        batch = whole[: most - filled]
        if sample_shapes(batch.x) != sample_shapes(tuple(parts)):
            raise InputError("the samples have different sizes: resize or crop them to one")
        for part, values in zip(parts, as_tuple(batch.x), strict=True):
            part[filled : filled + len(batch)] = values
        labels.append(batch.y)
        filled += len(batch)
        if filled == most:
            break
    if not filled:
        raise InputError(f"the data is empty: {ACCEPTED}")
    known = [y for y in labels if y is not None]
    x = tuple(parts) if len(parts) > 1 else parts[0]
    return Samples(take(x, slice(filled)), torch.cat(known) if len(known) == len(labels) else None)


def most_held(like: Samples) -> int:
    return MAX_DRAWN_BYTES // max(sum(part[0].nbytes for part in as_tuple(like.x)), 1)


def _affordable(batch: Samples, wanted: int) -> int:
    most = most_held(batch)
    if most < min(wanted, MIN_DRAWN):
        raise InputError(
            f"only {most} samples of shape {sample_shapes(batch.x)[0]} fit in {MAX_DRAWN_BYTES / 2**30:g} GiB: "
            "resize them to what the network was trained on (--input-size)"
        )
    return min(wanted, most)


def known_labels(dataset: Any) -> Tensor | None:
    """The labels, where the data offers them without reading its images."""
    if is_batch(dataset):
        return as_samples(dataset).y
    if not _is_indexed(dataset):
        return None
    if isinstance(dataset, Subset):
        labels = known_labels(dataset.dataset)
        return None if labels is None else labels[torch.as_tensor(dataset.indices, dtype=torch.long)]
    is_labelled_tensors = isinstance(dataset, TensorDataset) and len(dataset.tensors) == 2
    return _class_indices(
        dataset.tensors[1] if is_labelled_tensors else getattr(dataset, "targets", None), len(dataset)
    )


def _class_indices(labels: Any, size: int) -> Tensor | None:
    try:
        y = torch.as_tensor(labels).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        return None
    return y.long().flatten() if y.shape in ((size,), (size, 1)) and (y == y.long()).all() else None


def as_samples(batch: Any) -> Samples:
    if not is_batch(batch):
        raise InputError(f"the data yields a {type(batch).__name__} that is not inputs and labels: {ACCEPTED}")
    inputs: Any
    labels: Any
    inputs, labels = (batch, None) if _is_array(batch) else (*batch, None)[:2]
    parts = [torch.as_tensor(part).detach().cpu() for part in ([inputs] if _is_array(inputs) else inputs)]
    sizes = [len(part) if part.ndim else 0 for part in (*parts, *([labels] if _is_array(labels) else []))]
    if not sizes[0]:
        raise InputError(f"the data is empty: {ACCEPTED}")
    if len(set(sizes)) > 1:
        raise InputError(f"the data's inputs and labels have the lengths {sizes}: give one of each for every sample")
    x = tuple(part.float() if part.is_floating_point() else part for part in parts)
    return Samples(x if len(x) > 1 else x[0], _class_indices(labels, sizes[0]))
