"""The training set, which is read one batch at a time."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from amc_env.data.batch import Batch
from amc_env.data.reading import Data, Reader
from amc_env.data.samples import class_order, draw, max_drawn, read_samples
from amc_env.errors import InputError

# Without a validation split, at most this share of the samples is held out.
MAX_HELD_OUT = 0.2
MAX_STREAMED = 2**24


@dataclass(frozen=True)
class TrainingSet:
    """The samples of `source` at `indices`. `source` is a `Batch`, or else a data set that `reader` collates."""

    source: Any
    indices: Tensor
    reader: Reader | None = None

    @classmethod
    def of(cls, data: Data, seed: int) -> "TrainingSet":
        """The indices are a stratified shuffle, so that holding out a prefix takes the same share of every class."""
        reader = replace(Reader.of(data), follows_samplers=True)
        dataset = reader.dataset
        if dataset is None:
            samples = reader.convert(reader.data) if reader.form == "memory" else _read_stream(reader, seed)
            whole = cls(samples, torch.arange(len(samples)))
        else:
            whole = cls(dataset, torch.arange(len(dataset)), reader)
        if not len(whole):
            raise InputError("the data is empty: give samples to train on")
        labels, generator = whole.labels(), torch.Generator().manual_seed(seed)
        order = class_order(torch.zeros(len(whole)) if labels is None else labels, generator, balanced=False)
        return replace(whole, indices=order)

    @classmethod
    def without(cls, reader: Reader, excluded: Tensor) -> "TrainingSet":
        """All of the data, which can be indexed, but the samples at the indices `excluded`. Nothing is read yet."""
        source = reader.convert(reader.data) if reader.form == "memory" else reader.dataset
        is_kept = torch.ones(len(source), dtype=torch.bool).index_fill_(0, excluded, False)
        return cls(source, is_kept.nonzero().flatten(), None if reader.form == "memory" else reader)

    def labels(self) -> Tensor | None:
        """The class labels of all of `source`, if they are available without reading the inputs."""
        return self.reader.labels(self.source) if self.reader else self.source.target

    def __len__(self) -> int:
        return len(self.indices)

    def first(self, max_count: int) -> Batch:
        if self.reader is None:
            return self.source[self.indices[:max_count]]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return read_samples(self.reader, self.source, self.indices[:max_count])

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
        if self.reader is None:
            return (self.source[part] for part in parts)
        order = [part.tolist() for part in parts]
        workers = getattr(self.reader.data, "num_workers", 0)
        return iter(DataLoader(self.source, batch_sampler=order, collate_fn=self.reader.collate, num_workers=workers))


def _read_stream(data: Data, seed: int) -> Batch:
    """Data that cannot be indexed is read once, and kept in memory."""
    samples = draw(data, MAX_STREAMED, seed)
    if len(samples) == max_drawn(samples, samples.sample_shapes):
        message = f"only the stream's first {len(samples):,} samples are used: give a Dataset that can be indexed"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return samples
