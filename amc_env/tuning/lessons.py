"""The samples that are trained on, read a batch at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from amc_env.data import Data, Samples, as_samples, balanced_order, draw, indexed, is_batch, known_labels, read_samples
from amc_env.errors import InputError

# Without a validation split, at most this share of the samples is held out.
MOST_HELD_OUT = 0.2
MOST_STREAMED = 2**24


@dataclass(frozen=True)
class Lessons:
    """Those of `source`'s samples that `indices` names. `collate` is None where it is in memory."""

    source: Any
    indices: Tensor
    collate: Any = None
    readers: int = 0

    @classmethod
    def of(cls, data: Data, seed: int) -> "Lessons":
        """In the order of a search's draw, so that the same samples are held out. A stream is read once, and kept."""
        found = None if is_batch(data) else indexed(data)
        source, collate = found or (as_samples(data) if is_batch(data) else draw(data, MOST_STREAMED, seed), None)
        if not len(source):
            raise InputError("the data is empty: give samples to train on")
        labels = known_labels(source) if found else source.y
        generator = torch.Generator().manual_seed(seed)
        order = balanced_order(torch.zeros(len(source)) if labels is None else labels, generator)
        return cls(source, order, collate, data.num_workers if isinstance(data, DataLoader) else 0)

    def __len__(self) -> int:
        return len(self.indices)

    def first(self, most: int) -> Samples:
        if self.collate is None:
            return self.source[self.indices[:most]]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return read_samples(self.source, self.indices[:most], self.collate)

    def hold_out(self, most: int) -> tuple["Lessons", Samples]:
        if len(self) < 2:
            raise InputError("the data has one sample: give at least a few hundred, to train and validate on")
        held = self.first(max(min(most, int(MOST_HELD_OUT * len(self))), 1))
        return replace(self, indices=self.indices[len(held) :]), held

    def shuffled(self, batches: int) -> Iterator[Samples]:
        """By the global generator, which a data set's own random transforms use too."""
        parts = self.indices[torch.randperm(len(self))].tensor_split(batches)
        if self.collate is None:
            return (self.source[part] for part in parts)
        order = [part.tolist() for part in parts]
        loader = DataLoader(self.source, batch_sampler=order, collate_fn=self.collate, num_workers=self.readers)
        return map(as_samples, loader)
