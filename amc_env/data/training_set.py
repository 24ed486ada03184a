"""The training set, which is read one batch at a time."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler

from amc_env.data.batch import Batch
from amc_env.data.reading import Data, as_batch, indexable_dataset, is_batch, known_labels
from amc_env.data.samples import class_order, draw, max_drawn, read_samples
from amc_env.errors import InputError

# Without a validation split, at most this share of the samples is held out.
MAX_HELD_OUT = 0.2
MAX_STREAMED = 2**24


@dataclass(frozen=True)
class TrainingSet:
    """The samples of `source` at `indices`. `source` is a data set with a `collate` function, or else a `Batch`."""

    source: Any
    indices: Tensor
    collate: Any = None
    num_workers: int = 0

    @classmethod
    def of(cls, data: Data, seed: int) -> "TrainingSet":
        """The indices are a stratified shuffle, so that holding out a prefix takes the same share of every class."""
        found = None if is_batch(data) else indexable_dataset(data) or _sampler_subset(data)
        source, collate = found or (as_batch(data) if is_batch(data) else _read_stream(data, seed), None)
        if not len(source):
            raise InputError("the data is empty: give samples to train on")
        labels = known_labels(source) if found else source.target
        generator = torch.Generator().manual_seed(seed)
        order = class_order(torch.zeros(len(source)) if labels is None else labels, generator, balanced=False)
        return cls(source, order, collate, data.num_workers if isinstance(data, DataLoader) else 0)

    @classmethod
    def without(cls, data: Data, excluded: Tensor) -> "TrainingSet":
        """All of `data`, which can be indexed, but the samples at the indices `excluded`. Nothing is read yet."""
        source, collate = (None if is_batch(data) else indexable_dataset(data)) or (as_batch(data), None)
        is_kept = torch.ones(len(source), dtype=torch.bool).index_fill_(0, excluded, False)
        return cls(
            source, is_kept.nonzero().flatten(), collate, data.num_workers if isinstance(data, DataLoader) else 0
        )

    def __len__(self) -> int:
        return len(self.indices)

    def first(self, max_count: int) -> Batch:
        if self.collate is None:
            return self.source[self.indices[:max_count]]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return read_samples(self.source, self.indices[:max_count], self.collate)

    def hold_out(self, max_count: int) -> tuple["TrainingSet", Batch]:
        """The remaining training set, and up to `max_count` samples for validation."""
        if len(self) < 2:
            raise InputError("the data has one sample: give at least a few hundred, to train and validate on")
        held_out = self.first(max(min(max_count, int(MAX_HELD_OUT * len(self))), 1))
        return replace(self, indices=self.indices[len(held_out) :]), held_out

    def repeated(self, parts: int, size: int, seed: int) -> Iterator["TrainingSet"]:
        """`parts` sets of `size` samples. No sample is repeated before all have been taken."""
        generator, pending = torch.Generator().manual_seed(seed), self.indices[:0]
        for _ in range(parts):
            while len(pending) < size:
                pending = torch.cat([pending, self.indices[torch.randperm(len(self), generator=generator)]])
            yield replace(self, indices=pending[:size])
            pending = pending[size:]

    def shuffled(self, batches: int) -> Iterator[Batch]:
        """One epoch in `batches` batches. It shuffles with the global generator, which random transforms also use."""
        parts = self.indices[torch.randperm(len(self))].tensor_split(batches)
        if self.collate is None:
            return (self.source[part] for part in parts)
        order = [part.tolist() for part in parts]
        loader = DataLoader(self.source, batch_sampler=order, collate_fn=self.collate, num_workers=self.num_workers)
        return map(as_batch, loader)


def _sampler_subset(data: Data) -> tuple[Any, Any] | None:
    """The part of a loader's data set that its sampler visits, and its collate function."""
    if not isinstance(data, DataLoader) or data.batch_sampler is None or not indexable_dataset(data.dataset):
        return None
    if isinstance(data.sampler, WeightedRandomSampler):
        return Subset(data.dataset, data.sampler.weights.nonzero().flatten().tolist()), data.collate_fn
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        visited = sorted({int(index) for batch in data.batch_sampler for index in batch})
    return Subset(data.dataset, visited), data.collate_fn


def _read_stream(data: Data, seed: int) -> Batch:
    """Data that cannot be indexed is read once, and kept in memory."""
    samples = draw(data, MAX_STREAMED, seed)
    if len(samples) == max_drawn(samples):
        message = f"only the stream's first {len(samples):,} samples are used: give a Dataset that can be indexed"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return samples
