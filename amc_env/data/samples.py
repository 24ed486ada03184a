"""Drawing the few thousand samples that a search holds in memory from the user's data."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from amc_env.data.batch import Batch
from amc_env.data.call_format import ACCEPTED
from amc_env.data.loaders import with_shuffled_batches
from amc_env.data.reading import Data, Reader
from amc_env.data.sizes import Shapes, concatenate
from amc_env.errors import InputError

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


def read_samples(reader: Reader, dataset: Any, indices: Tensor) -> Batch:
    # The first sample is read alone, so that oversized samples are refused before a whole batch is loaded.
    parts = filter(len, [indices[:1], *indices[1:].split(READ_BATCH)])
    return first_samples((reader.collate([dataset[index] for index in some.tolist()]) for some in parts), len(indices))


def first_samples(batches: Iterable[Batch], count: int) -> Batch:
    """Up to `count` samples, and no more than fit in `MAX_DRAWN_BYTES`."""

    def capped(like: Batch, shapes: Shapes) -> int:
        limit = max_drawn(like, shapes)
        if limit < min(count, MIN_DRAWN):
            raise InputError(
                f"only {limit} samples of shape {shapes[0]} fit in {MAX_DRAWN_BYTES / 2**30:g} GiB: "
                "resize them to what the network was trained on (--input-size)"
            )
        return min(count, limit)

    stream = iter(batches)
    if (first := next(stream, None)) is None:
        raise InputError(f"the data is empty: {ACCEPTED}")
    return concatenate(chain([first], stream), partial(capped, first)) or first


def max_drawn(like: Batch, shapes: Shapes) -> int:
    """How many samples of these shapes, and of the types of `like`, fit in `MAX_DRAWN_BYTES`."""
    sizes = (math.prod(shape) * tensor.element_size() for shape, tensor in zip(shapes, like.tensors, strict=True))
    return MAX_DRAWN_BYTES // max(sum(sizes), 1)


def _draw(data: Data, count: int, seed: int, balanced: bool) -> tuple[Batch, Tensor | None]:
    """The samples, and their indices in `data` if it can be indexed."""
    generator, reader = torch.Generator().manual_seed(seed), Reader.of(data)

    def order(labels: Tensor | None, size: int) -> Tensor:
        return class_order(torch.zeros(size) if labels is None else labels, generator, balanced)[:count]

    if reader.form == "memory":
        samples = reader.convert(reader.data)
        drawn = order(samples.target, len(samples))
        return samples[drawn], drawn
    # A loader's shuffling and a data set's random transforms use the global generator.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if (dataset := reader.dataset) is not None:
            labels = reader.labels()
            indices = order(labels, len(dataset))
            samples = read_samples(reader, dataset, indices)
        else:
            stream = replace(reader, data=with_shuffled_batches(reader.data)) if reader.follows_samplers else reader
            labels, indices, samples = None, None, first_samples(stream, count)
    if labels is not None:
        return samples, indices
    by_class = order(samples.target, len(samples))
    return samples[by_class], None if indices is None else indices[by_class]
