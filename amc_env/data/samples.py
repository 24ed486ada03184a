"""Drawing the few thousand samples that a search holds in memory from the user's data."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from amc_env.data.batch import Batch
from amc_env.data.reading import ACCEPTED, Data, as_batch, batches, indexable_dataset, is_batch, known_labels
from amc_env.errors import InputError, first_line

# At most this many bytes of samples are read from a Dataset or DataLoader. If that limit cuts a draw to fewer than
# `MIN_DRAWN` samples, the data is refused.
MAX_DRAWN_BYTES = 3 * 2**30
MIN_DRAWN = 64
READ_BATCH = 16


def class_order(labels: Tensor, generator: torch.Generator, balanced: bool) -> Tensor:
    """A stratified shuffle of the indices.

    With `balanced`, every prefix holds the classes in equal numbers, as far as their sizes allow. Otherwise every
    prefix holds them in the proportions of the whole.
    """
    shuffled = torch.randperm(len(labels), generator=generator)
    classes, by_class = labels[shuffled].sort(stable=True)
    starts, ends = (torch.searchsorted(classes, classes, side=side) for side in ("left", "right"))
    rank = torch.empty(len(labels), dtype=torch.float64)
    rank[by_class] = ((torch.arange(len(labels)) - starts).double() + 0.5) / (1 if balanced else ends - starts)
    return shuffled[rank.argsort(stable=True)]


def draw(data: Data, count: int, seed: int, balanced: bool = True) -> Batch:
    """Up to `count` samples, in `class_order`. If `data` can be indexed, only the drawn samples are read."""
    return _draw(data, count, seed, balanced)[0]


def draw_split(
    data: Data, validation: Data | None, calibration_count: int, validation_count: int, seed: int, balanced: bool = True
) -> tuple[Batch, Batch, Tensor | None]:
    """Calibration and validation samples. Without `validation`, they are disjoint draws from `data`.

    The third result has the indices in `data` of the validation samples. It is None if `data` cannot be indexed.
    """
    if validation is not None:
        calibration, indices = _draw(data, calibration_count, seed, True)
        return calibration, draw(validation, validation_count, seed, balanced), None if indices is None else indices[:0]
    wanted = calibration_count + validation_count
    samples, indices = _draw(data, wanted, seed, balanced)
    if len(samples) < 2:
        raise InputError("the data has one sample: give at least a few hundred, to calibrate and validate on")
    held_out = min(max(len(samples) * validation_count // wanted, 1), len(samples) - 1)
    # Validation gets the first samples. They are the best balanced, because a small class runs out later in the order.
    return samples[held_out:], samples[:held_out], None if indices is None else indices[:held_out]


def read_samples(dataset: Any, indices: Tensor, collate: Any) -> Batch:
    return _concatenate(_read(dataset, indices, collate), len(indices))


def check_shapes(samples: Batch, others: Batch, name: str) -> None:
    found, expected = samples.sample_shapes, others.sample_shapes
    if found != expected:
        raise InputError(
            f"the {name} inputs have the shape {found} and the others {expected}: resize all splits to one size"
        )


def max_drawn(like: Batch) -> int:
    """How many samples of this size fit in `MAX_DRAWN_BYTES`."""
    return MAX_DRAWN_BYTES // like.sample_bytes


def _draw(data: Data, count: int, seed: int, balanced: bool) -> tuple[Batch, Tensor | None]:
    """The samples, and their indices in `data` if it can be indexed."""
    generator = torch.Generator().manual_seed(seed)

    def order(labels: Tensor | None, size: int) -> Tensor:
        return class_order(torch.zeros(size) if labels is None else labels, generator, balanced)[:count]

    if is_batch(data):
        samples = as_batch(data)
        drawn = order(samples.target, len(samples))
        return samples[drawn], drawn
    # A loader's shuffling and a data set's random transforms use the global generator.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if found := indexable_dataset(data):
            dataset, collate = found
            labels = known_labels(dataset)
            indices = order(labels, len(dataset))
            samples = read_samples(dataset, indices, collate)
        else:
            labels, indices, samples = None, None, _concatenate(batches(data), count)
    if labels is not None:
        return samples, indices
    by_class = order(samples.target, len(samples))
    return samples[by_class], None if indices is None else indices[by_class]


def _read(dataset: Any, indices: Tensor, collate: Any) -> Iterator[Batch]:
    # The first sample is read alone, so that oversized samples are refused before a whole batch is loaded.
    for some in filter(len, [indices[:1], *indices[1:].split(READ_BATCH)]):
        items = [dataset[index] for index in some.tolist()]
        try:
            batch = collate(items)
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"the samples cannot be stacked ({first_line(error)[:80]}): make each a tensor of one size"
            ) from error
        yield as_batch(batch)


def _concatenate(stream: Iterator[Batch], count: int) -> Batch:
    """The first `count` samples, copied into preallocated tensors: `torch.cat` would need twice the memory."""
    if (batch := next(stream, None)) is None:
        raise InputError(f"the data is empty: {ACCEPTED}")
    count = _capped(count, batch)
    drawn = batch.without_target().map(lambda tensor: tensor.new_empty(count, *tensor.shape[1:]))
    labels, filled = [], 0
    while batch is not None:
        batch = batch[: count - filled]
        if batch.sample_shapes != drawn.sample_shapes:
            raise InputError("the samples have different sizes: resize or crop them to one")
        for destination, values in zip(drawn.tensors, batch.tensors, strict=True):
            destination[filled : filled + len(batch)] = values
        labels.append(batch.target)
        filled += len(batch)
        batch = next(stream, None) if filled < count else None
    return replace(drawn[:filled], target=None if any(y is None for y in labels) else torch.cat(labels))


def _capped(count: int, like: Batch) -> int:
    limit = max_drawn(like)
    if limit < min(count, MIN_DRAWN):
        raise InputError(
            f"only {limit} samples of shape {like.sample_shapes[0]} fit in {MAX_DRAWN_BYTES / 2**30:g} GiB: "
            "resize them to what the network was trained on (--input-size)"
        )
    return min(count, limit)
