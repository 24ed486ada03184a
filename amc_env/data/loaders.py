"""Loaders and streams whose order or repeatability cannot be relied on."""

import copy
import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset, Subset, WeightedRandomSampler

from amc_env.errors import InputError

MAX_SAMPLER_EPOCHS = 8
MAX_KEPT_BYTES = 2**30


def sampler_subset(loader: DataLoader[Any]) -> Subset[Any] | None:
    """The part of a loader's data set that its sampler visits. None if the sampler does not give plain indices."""
    if loader.batch_sampler is None:
        return None
    if isinstance(loader.sampler, WeightedRandomSampler):
        return Subset(loader.dataset, loader.sampler.weights.nonzero().flatten().tolist())
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        indices = itertools.chain.from_iterable(loader.batch_sampler)
        try:  # a sampler may never end
            visited = set(map(operator.index, itertools.islice(indices, MAX_SAMPLER_EPOCHS * len(loader.dataset))))  # type: ignore[arg-type]
        except TypeError:
            return None
    return Subset(loader.dataset, sorted(visited))


def with_shuffled_batches(data: Any) -> Any:
    """A loader whose data set gives whole batches, with those in a random order. Other `data` is returned as it is."""
    if not isinstance(data, DataLoader) or data.batch_sampler is not None or not isinstance(data.dataset, Sized):
        return data
    if isinstance(data.dataset, IterableDataset):
        return data
    keys = list(itertools.islice(data.sampler, MAX_SAMPLER_EPOCHS * len(data.dataset)))
    order = [keys[index] for index in torch.randperm(len(keys)).tolist()]
    return DataLoader(data.dataset, None, sampler=order, collate_fn=data.collate_fn)


def repeatable(data: Any) -> Any:
    """`data`, in a form that can be read several times. A stream may not start again, so a small one is kept."""
    source = data.dataset if isinstance(data, DataLoader) else data
    is_stream = isinstance(source, Iterable) and not (isinstance(source, Iterator) or hasattr(source, "__getitem__"))
    if not (is_stream or isinstance(source, IterableDataset)) or getattr(source, "is_checked", False):
        return data
    items, size = [], 0
    with torch.random.fork_rng(devices=[]):
        for item in (stream := iter(data)):
            items.append(copy.deepcopy(item))  # the stream may reuse its buffer
            if (size := size + sum(getattr(leaf, "nbytes", 8) for leaf in tree_leaves(item))) > MAX_KEPT_BYTES:
                items.clear()
                deque(stream, maxlen=0)
                if next(iter(data), None) is None:
                    raise InputError("the test data can be read only once, and is too large to keep: give a Dataset")
                return data
    if source is not data:
        return DataLoader(_KeptStream(items), None, collate_fn=lambda batch: batch)
    return _KeptStream(items) if isinstance(data, IterableDataset) else iter(items)


class _KeptStream(IterableDataset[Any]):
    def __init__(self, items: list[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)
