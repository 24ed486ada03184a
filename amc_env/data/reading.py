"""`Reader`: the forms of data that users pass (tensors, mappings, Datasets, DataLoaders and lists) as `Batch`es."""

import copy
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from amc_env.base.copying import working_copy
from amc_env.base.versions import FIRST_ANALYSIS, NEWEST_ANALYSIS
from amc_env.data.batch import Batch
from amc_env.data.call_format import ACCEPTED, CallFormat, as_tensors, class_indices, to_tensor
from amc_env.data.loaders import sampler_subset
from amc_env.data.matching import Matcher
from amc_env.data.sizes import concatenate
from amc_env.errors import InputError

Data = Batch | Tensor | Mapping[str, Any] | Sequence[Any] | Dataset[Any] | Iterable[Any]
Form = Literal["memory", "samples", "batches"]
BATCH_SIZE = 125
# The format is found on a batch of this many samples. No usual image has as many channels, so the two are told apart.
MATCHED_SAMPLES = 5


@dataclass(frozen=True)
class Reader:
    """`data` is one batch ("memory"), or holds or yields single "samples" or "batches".

    `call_format` converts a batch. If it is None, as when no network was given, each batch's form decides.
    `has_labels` is false if the batches are known to have no class labels. Unless it `follows_samplers`, a loader
    with a sampler of its own is read as a stream, as the first version of the analysis read it.
    """

    data: Any
    form: Form
    call_format: CallFormat | None = None
    has_labels: bool = True
    follows_samplers: bool = True
    # Copies of a reader share this, because a sampler may be readable only once.
    _subset: list[Any] = field(default_factory=list, repr=False, compare=False)

    @classmethod
    def of(cls, data: Data, model: nn.Module | None = None) -> "Reader":
        """With `model`, the first of the possible readings on which it runs."""
        if isinstance(data, Reader):
            return data
        if isinstance(data, Iterator) and not isinstance(data, Dataset):
            data = _Replayed(data)
        readers = [cls(data, form) for form in _possible_forms(data)]
        if model is None or isinstance(data, Batch):
            return readers[0]
        matcher, failed = Matcher(working_copy(model)), []
        if isinstance(data, tuple | list) and readers[0].form == "samples" and _holds_batches(data, matcher):
            readers.sort(key=lambda reader: reader.form != "batches")
        with torch.random.fork_rng(devices=[]):
            for reader in readers:
                item, count = reader._first_item()
                call_format, runs = matcher.match(item, count)
                if runs:
                    batch = call_format(item)
                    if len(batch) != count and batch.sample_shapes[0][:1] == (count,) != (1,):
                        raise InputError("the loader's batches have the samples on axis 1: collate them batch first")
                    return replace(reader, call_format=call_format, has_labels=batch.target is not None)
                failed.append(replace(reader, call_format=call_format))
        return failed[0]

    def __iter__(self) -> Iterator[Batch]:
        """Every sample, a batch at a time."""
        if self.form == "memory":
            yield from self.convert(self.data).split(BATCH_SIZE)
        elif self.form == "batches":
            yield from map(self.convert, _items(self.data))
        else:
            items = _items(self.data)
            while some := list(itertools.islice(items, BATCH_SIZE)):
                yield self.collate(some)

    @property
    def dataset(self) -> Any:
        """The data set behind the data, or None if its samples cannot be read by index.

        A loader's samples are drawn from its data set, because the loader's first batches may all be of one class.
        """
        if isinstance(self.data, DataLoader):
            is_whole = (
                type(self.data.sampler) in (SequentialSampler, RandomSampler) and self.data.batch_size is not None
            )
            if not is_indexable(self.data.dataset):
                return None
            if is_whole:
                return self.data.dataset
            if self.follows_samplers and not self._subset:
                self._subset.append(sampler_subset(self.data))
            return self._subset[0] if self.follows_samplers else None
        return self.data if self.form == "samples" and is_indexable(self.data) else None

    def describe(self) -> str | None:
        """How a list or an iterator was read, since its type does not say what its items are."""
        if self.form == "memory" or isinstance(self.data, DataLoader | Dataset):
            return None
        return f"each item is read as {'one sample' if self.form == 'samples' else 'a batch'}"

    def convert(self, item: Any) -> Batch:
        return item if isinstance(item, Batch) else (self.call_format or Matcher(None).match(item)[0])(item)

    def collate(self, items: list[Any]) -> Batch:
        """Samples of the data set as a batch. If they cannot be stacked, as when their sizes differ, one at a time."""
        if (stacked := self._stacked(items)) is not None:
            return self.convert(stacked)
        if len(items) == 1:
            raise InputError(f"a sample of the data cannot be made into a batch: {ACCEPTED}")
        joined = concatenate((self.collate([item]) for item in items), lambda _: len(items))
        assert joined is not None
        return joined

    def labels(self, dataset: Any = None) -> Tensor | None:
        """All class labels, of the data or of `dataset`, if they are available without reading the inputs."""
        if self.form == "memory":
            return self.convert(self.data).target
        dataset = self.dataset if dataset is None else dataset
        if isinstance(dataset, Subset):
            labels = self.labels(dataset.dataset)
            return None if labels is None else labels[to_tensor(dataset.indices).long()]
        if not self.has_labels or not is_indexable(dataset):
            return None
        is_pair = isinstance(dataset, TensorDataset) and len(dataset.tensors) == 2
        allow_one_hot = self.call_format is not None and not self.call_format.is_plain
        labels = dataset.tensors[1] if is_pair else getattr(dataset, "targets", None)
        return class_indices(labels, len(dataset), allow_one_hot)

    def _stacked(self, items: list[Any]) -> Any:
        """The items as the loader's `collate_fn` or the default one stacks them, or None if it cannot."""
        try:
            if isinstance(self.data, DataLoader) and self.data.collate_fn is not default_collate:
                return self.data.collate_fn(items)
            return default_collate([_without_none(as_tensors(item)) for item in items])
        except (TypeError, RuntimeError, ValueError, KeyError):
            return None

    def _first_item(self) -> tuple[Any, int | None]:
        """A batch as it is before `convert`, and its number of samples if that is known."""
        if self.form == "memory":
            return self.data, None
        is_samples = self.form == "samples" or self.dataset is not None
        source = self.data if self.dataset is None else self.dataset
        items = list(itertools.islice(_items(source), MATCHED_SAMPLES if is_samples else 1))
        if not items:
            raise InputError(f"the data is empty: {ACCEPTED}")
        if not is_samples:
            return items[0], None
        stacked = ((self._stacked(some), len(some)) for some in (items, items[:1]))
        return next((pair for pair in stacked if pair[0] is not None), (items[0], None))


class _Replayed:
    """An iterator that can be read again from its start. What has been read stays in memory."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._start = itertools.tee(iterator, 1)[0]

    def __iter__(self) -> Iterator[Any]:
        return copy.copy(self._start)


def read(data: Data, model: nn.Module, version: int = NEWEST_ANALYSIS) -> Reader:
    """`data` as `model` takes it. The first version of the analysis went by the data's form alone."""
    if version == FIRST_ANALYSIS:
        return replace(Reader.of(data), follows_samplers=False)
    return Reader.of(data, model)


def read_example(model: nn.Module, example: Any) -> Any:
    """`analyze`'s example. A mapping is read as a batch of data is, and so is a list of a detector's images."""
    is_wrapped_list = isinstance(example, tuple) and len(example) == 1 and isinstance(example[0], list)
    if isinstance(example, Mapping | list) or is_wrapped_list:
        call_format, runs = Matcher(working_copy(model)).match(example)
        if isinstance(example, Mapping) or (call_format.first == "listed" and runs):
            return call_format(example)
    return example


def is_indexable(data: Any) -> bool:
    is_container = isinstance(data, Sized) and hasattr(data, "__getitem__")
    return is_container and not isinstance(data, IterableDataset | Tensor | np.ndarray | str | Mapping)


def _items(data: Any) -> Iterator[Any]:
    return map(data.__getitem__, range(len(data))) if is_indexable(data) else iter(data)


def _without_none(item: Any) -> Any:
    """A data set without labels may give None in their place, which the default `collate_fn` refuses."""
    if isinstance(item, dict):
        return {key: value for key, value in item.items() if value is not None}
    return item[:-1] if type(item) is tuple and item and item[-1] is None else item


def _holds_batches(items: Sequence[Any], matcher: Matcher) -> bool:
    """Whether a list shows that its items are batches, although a network might also run on them stacked.

    A tagger's sample has a row of class labels too. But a loader's batches are lists or dicts, or end in a shorter one.
    """
    first, last = matcher.likeliest(items[0]), matcher.likeliest(items[-1])
    if first is None or last is None:
        return False
    is_from_loader = not isinstance(items[0], tuple) or len(last) < len(first) == len(items[len(items) // 2][0])
    return first.is_listed or bool(first.masks) or (first.target is not None and len(first) > 1 and is_from_loader)


def _possible_forms(data: Any) -> list[Form]:
    """The likeliest comes first."""
    if isinstance(data, Tensor | np.ndarray | Mapping | Batch):
        return ["memory"]
    if isinstance(data, tuple | list) and data:
        arrays = Tensor, np.ndarray
        head = data[0] if isinstance(data[0], tuple | list) else data[:1]
        is_pair = len(data) <= 2 and len(head) > 0 and all(isinstance(x, arrays) for x in head)
        are_items = isinstance(data, list) and len(data) == 2 and all(isinstance(x, tuple | list) for x in data)
        if (is_pair and not (are_items and isinstance(data[1][0], arrays))) or (
            isinstance(data, tuple) and len(data) < MATCHED_SAMPLES
        ):
            return ["memory", "samples", "batches"] if len({type(each) for each in data}) == 1 else ["memory"]
        return ["samples", "batches", "memory"] if len(data) < MATCHED_SAMPLES else ["samples", "batches"]
    if isinstance(data, DataLoader):
        return ["batches"]
    if isinstance(data, Dataset) or is_indexable(data):
        return ["samples", "batches"]
    if isinstance(data, Iterable) and not isinstance(data, str | bytes | os.PathLike):
        return ["batches", "samples"]
    raise InputError(f"the data is a {type(data).__name__}: {ACCEPTED}")
