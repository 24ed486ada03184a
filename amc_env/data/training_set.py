"""The samples that are trained on, read a batch at a time."""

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
    """Those of `source`'s samples that `indices` names. `collate` is None where it is in memory."""

    source: Any
    indices: Tensor
    collate: Any = None
    readers: int = 0

    @classmethod
    def of(cls, data: Data, seed: int) -> "TrainingSet":
        """Any first part has the classes in their own shares, so that holding it out starves none."""
        found = None if is_batch(data) else indexable_dataset(data) or _sampled(data)
        source, collate = found or (as_batch(data) if is_batch(data) else _streamed(data, seed), None)
        if not len(source):
            raise InputError("the data is empty: give samples to train on")
        labels = known_labels(source) if found else source.target
        generator = torch.Generator().manual_seed(seed)
        order = class_order(torch.zeros(len(source)) if labels is None else labels, generator, balanced=False)
        return cls(source, order, collate, data.num_workers if isinstance(data, DataLoader) else 0)

    def __len__(self) -> int:
        return len(self.indices)

    def first(self, most: int) -> Batch:
        if self.collate is None:
            return self.source[self.indices[:most]]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return read_samples(self.source, self.indices[:most], self.collate)

    def hold_out(self, most: int) -> tuple["TrainingSet", Batch]:
        if len(self) < 2:
            raise InputError("the data has one sample: give at least a few hundred, to train and validate on")
        held = self.first(max(min(most, int(MAX_HELD_OUT * len(self))), 1))
        return replace(self, indices=self.indices[len(held) :]), held

    def shuffled(self, batches: int) -> Iterator[Batch]:
        """By the global generator, which a data set's own random transforms use too."""
        parts = self.indices[torch.randperm(len(self))].tensor_split(batches)
        if self.collate is None:
            return (self.source[part] for part in parts)
        order = [part.tolist() for part in parts]
        loader = DataLoader(self.source, batch_sampler=order, collate_fn=self.collate, num_workers=self.readers)
        return map(as_batch, loader)


def _sampled(data: Data) -> tuple[Any, Any] | None:
    """The part of a loader's data set that its sampler visits, and its collate function."""
    if not isinstance(data, DataLoader) or data.batch_sampler is None or not indexable_dataset(data.dataset):
        return None
    if isinstance(data.sampler, WeightedRandomSampler):
        return Subset(data.dataset, data.sampler.weights.nonzero().flatten().tolist()), data.collate_fn
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        visited = sorted({int(index) for batch in data.batch_sampler for index in batch})
    return Subset(data.dataset, visited), data.collate_fn


def _streamed(data: Data, seed: int) -> Batch:
    """A stream is read once, and kept."""
    samples = draw(data, MAX_STREAMED, seed)
    if len(samples) == max_drawn(samples):
        message = f"only the stream's first {len(samples):,} samples are held: give a Dataset that can be indexed"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return samples
